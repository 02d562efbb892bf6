import pytest
import torch
from hypothesis import HealthCheck, settings

from support.projects import Project

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _repeatable():
    torch.default_generator.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    """For a file whose tests read the outcome of one slow command."""
    return Project(tmp_path_factory.mktemp("shared") / "my project")
