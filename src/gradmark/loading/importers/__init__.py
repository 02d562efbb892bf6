"""Other tools' result files. Each format is an `Importer`, and a line here."""

from gradmark.loading.importers import asv, pytest_benchmark
from gradmark.loading.importers.documents import Importer

IMPORTERS: tuple[Importer, ...] = (asv.read, pytest_benchmark.read)
