"""A suite's cases as pytest items."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from gradmark.loading.extras import import_extra
from gradmark.pytest_plugin.measuring import ProjectSession
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.errors import GradmarkError

_SESSIONS = pytest.StashKey[dict[Path, ProjectSession]]()


class CaseItem(pytest.Function):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class SuiteFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            import_extra("pytest_benchmark", "pytest")
            session = self._session()
            cases = session.cases_of(self.path)
        except GradmarkError as error:
            raise self.CollectError(str(error)) from None
        for case in cases:
            name = f"{case.op}[{case.test_id}]".encode("unicode_escape").decode()
            yield CaseItem.from_parent(self, name=name, callobj=_test_of(session, case))

    def _session(self) -> ProjectSession:
        folder = self.path.parent
        root = folder.parent if folder.name == "suites" else self.config.invocation_params.dir
        sessions = self.config.stash.setdefault(_SESSIONS, {})
        if root not in sessions:
            sessions[root] = ProjectSession(root, self.config)
            self.config.pluginmanager.register(sessions[root])
        return sessions[root]


def _test_of(session: ProjectSession, case: Case) -> Any:
    def test(benchmark: Any) -> None:
        session.test(case, benchmark)

    return test
