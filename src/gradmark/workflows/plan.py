"""From suites and filters to the cases that will run, and why the others will not."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradmark.execution.contender import Contender
from gradmark.execution.discovery import discover, survey
from gradmark.execution.interpreters import Interpreters
from gradmark.execution.protocol import Assignment
from gradmark.loading.machine import has_glibc, usable_cpus
from gradmark.loading.project import Project
from gradmark.loading.selection import Selection
from gradmark.loading.settings import Settings
from gradmark.loading.suites import Suite, expand
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.catalogue import Catalogue
from gradmark.vocabulary.records import Environment, Measurement, Status


@dataclass(frozen=True)
class Plan:
    project: Project
    settings: Settings
    interpreters: Interpreters
    catalogue: Catalogue
    suites: tuple[str, ...]
    cases: tuple[Case, ...]
    environment: Environment
    device_obstacles: Mapping[str, str | None]

    def foregone(self, case: Case) -> Measurement | None:
        """The record of a case that cannot start."""
        broken = self.catalogue.broken_home(case.op)
        if broken := broken or self.catalogue.broken_extension(case.op, case.implementation):
            return Measurement(case, Status.ERROR, self.project.without_private_paths(str(broken)))
        entry = self.catalogue.ops[case.op].implementations[case.implementation]
        reason = self.device_obstacles[case.device] or entry.obstacle(case.dtype, case.device)
        if not reason and case.threads > len(usable_cpus()):
            reason = f"needs {case.threads} CPUs, and {len(usable_cpus())} can be used here"
        return Measurement(case, Status.SKIPPED, reason, entry.third_party) if reason else None

    def assignment(self, case: Case) -> Assignment:
        op = self.catalogue.ops[case.op]
        files = (op.file, op.implementations[case.implementation].file)
        is_pinned = self.settings.allocator == "pinned"
        return Assignment(self.project, files, case, self.settings.seed, is_pinned)

    def contender(self, case: Case) -> Contender:
        entry = self.catalogue.ops[case.op].implementations[case.implementation]
        assignment = self.assignment(case)
        return Contender(self.interpreters, assignment, self.settings.timeout, entry.third_party)


def make_plan(
    project: Project,
    settings: Settings,
    interpreters: Interpreters,
    suites: list[Suite],
    selection: Selection,
) -> Plan:
    catalogue = discover(interpreters, project, settings.timeout)
    cases = selection.apply(expand(suites, catalogue))
    environment, obstacles = survey(interpreters, (case.device for case in cases))
    environment["machine"] = settings.machine or environment["machine"]
    environment["allocator"] = settings.allocator if has_glibc() else "system"
    environment["seed"] = str(settings.seed)
    environment = {key: project.without_private_paths(text) for key, text in environment.items()}
    names = tuple(suite.name for suite in suites)
    return Plan(
        project, settings, interpreters, catalogue, names, tuple(cases), environment, obstacles
    )
