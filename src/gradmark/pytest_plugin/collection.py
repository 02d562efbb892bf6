"""A suite's cases as pytest items."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from gradmark.model.case import Case
from gradmark.model.errors import GradmarkError
from gradmark.pytest_plugin.measuring import ProjectSession
from gradmark.system.extras import import_extra

_SESSION = pytest.StashKey[ProjectSession]()


class CaseItem(pytest.Function):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class SuiteCollector(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            import_extra("pytest_benchmark", "pytest")
            session = self._session()
            cases = session.cases_of(self.path)
        except GradmarkError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            name = case.test_name.encode("unicode_escape").decode()
            yield CaseItem.from_parent(self, name=name, callobj=_test_of(session, case))

    def _session(self) -> ProjectSession:
        folder = self.path.parent
        root = folder.parent if folder.name == "suites" else self.config.invocation_params.dir
        if _SESSION not in self.config.stash:
            self.config.stash[_SESSION] = ProjectSession(root, self.config)
            self.config.pluginmanager.register(self.config.stash[_SESSION])
        session = self.config.stash[_SESSION]
        if session.root != root:  # one process can hold only one package named ops
            raise GradmarkError(f"{root} is a second project; run pytest once for each")
        return session


def _test_of(session: ProjectSession, case: Case) -> Any:
    def test(benchmark: Any) -> None:
        session.test(case, benchmark)

    return test
