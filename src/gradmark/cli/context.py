"""What most commands start with."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradmark.loading.project import Project
    from gradmark.loading.settings import Settings


def open_project(**options: object) -> tuple["Project", "Settings"]:
    """The project in the current folder, and its settings under the options that were given."""
    from gradmark.loading.project import Project
    from gradmark.loading.settings import read_settings

    project = Project(Path.cwd())
    return project, read_settings(project, **options)
