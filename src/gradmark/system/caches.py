"""Where gradmark keeps what it can build again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def extension_cache() -> Path:
    return Path(os.environ.get("GRADMARK_CACHE") or user_cache_path("gradmark")) / "extensions"


def numba_cache(project_root: Path, source_digest: str) -> Path:
    return project_root / "__pycache__" / f"numba-{source_digest}"
