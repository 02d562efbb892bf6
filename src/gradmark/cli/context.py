"""What most commands start with."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradmark.config.settings import Settings
    from gradmark.project.layout import Project


def open_project(**options: object) -> tuple["Project", "Settings"]:
    """The project in the current folder, and its settings under the options that were given."""
    from gradmark.config.settings import read_settings
    from gradmark.project.layout import Project

    project = Project(Path.cwd())
    return project, read_settings(project, **options)
