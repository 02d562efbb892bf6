"""Other tools' result files. Each format is a module whose `read` is an `Importer`, named here."""

from importlib import import_module

from gradmark.loading.importers.documents import Importer

_FORMATS = ("asv", "pytest_benchmark")
IMPORTERS: list[Importer] = [import_module(f"{__name__}.{name}").read for name in _FORMATS]
