"""The built-in ops, a subpackage per family."""

from pathlib import Path

# A wheel holds the families here. A checkout keeps them in its top-level ops/.
_package = Path(__file__).parent
if not (_package / "_common").is_dir():
    __path__.append(str(_package.parents[2] / "ops"))
