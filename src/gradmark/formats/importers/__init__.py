"""Other tools' result files. Each format is a module that is an `Importer`, named here."""

from importlib import import_module

from gradmark.formats.importers._common import Importer

_FORMATS = ("asv", "pytest_benchmark")
IMPORTERS: list[Importer] = [import_module(f"{__name__}.{name}") for name in _FORMATS]
TOOLS = " or ".join(importer.TOOL for importer in IMPORTERS)
