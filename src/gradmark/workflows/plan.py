"""From suites and filters to the cases that will run, and why the others will not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradmark.analysis.comparing import absent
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
from gradmark.vocabulary.findings import Review
from gradmark.vocabulary.records import Environment, Measurement, Status


@dataclass(frozen=True)
class Plan:
    project: Project
    settings: Settings
    interpreters: Interpreters
    catalogue: Catalogue
    suites: tuple[str, ...] = ()
    cases: tuple[Case, ...] = ()
    environment: Environment = field(default_factory=dict)
    device_obstacles: Mapping[str, str | None] = field(default_factory=dict)
    reviews: tuple[Review, ...] = ()  # what the probes found, where they have run

    def with_suites(self, suites: list[Suite], selection: Selection) -> "Plan":
        plan = self.with_cases(selection.apply(expand(suites, self.catalogue)))
        return replace(plan, suites=tuple(suite.name for suite in suites))

    def with_cases(self, cases: Sequence[Case]) -> "Plan":
        facts, obstacles = survey(self.interpreters, (case.device for case in cases))
        facts["machine"] = self.settings.machine or facts["machine"]
        facts["allocator"] = self.settings.allocator if has_glibc() else "system"
        facts["seed"] = str(self.settings.seed)
        facts = {key: self.project.without_private_paths(text) for key, text in facts.items()}
        return replace(self, cases=tuple(cases), environment=facts, device_obstacles=obstacles)

    def foregone(self, case: Case) -> Measurement | None:
        """The record of a case that cannot start."""
        broken = self.catalogue.broken_home(case.op)
        if broken := broken or self.catalogue.broken_extension(case.op, case.implementation):
            return Measurement(case, Status.ERROR, self.project.without_private_paths(str(broken)))
        op = self.catalogue.ops.get(case.op)
        entry = op.implementations.get(case.implementation) if op else None
        known = op.known_params if op else None
        if entry is None or (known is not None and not known >= {*case.params.values}):
            return absent(case)  # the case comes from another revision
        reason = self.device_obstacles[case.device] or entry.obstacle(case.dtype, case.device)
        if not reason and case.threads > len(usable_cpus()):
            reason = f"needs {case.threads} CPUs, and {len(usable_cpus())} can be used here"
        if reason:
            return Measurement(case, Status.SKIPPED, reason, entry.third_party)
        review = self._review_of(case)
        if review and review.status is Status.WRONG:
            return Measurement(case, Status.WRONG, review.gist, entry.third_party)
        return None

    def reviewed(self, measurement: Measurement) -> Measurement:
        """A case that is right in itself is suspect if the probes fault its implementation."""
        review = self._review_of(measurement.case)
        if measurement.status is not Status.OK or not review:
            return measurement
        is_faulted = review.status not in (Status.OK, Status.SKIPPED)
        return (
            replace(measurement, status=Status.SUSPECT, reason=review.gist)
            if is_faulted
            else measurement
        )

    def _review_of(self, case: Case) -> Review | None:
        name = case.op, case.implementation
        return next((each for each in self.reviews if (each.op, each.implementation) == name), None)

    def assignment(self, case: Case) -> Assignment:
        op = self.catalogue.ops[case.op]
        files = (op.file, op.implementations[case.implementation].file)
        is_pinned = self.settings.allocator == "pinned"
        return Assignment(self.project, files, case, self.settings.seed, is_pinned)

    def contender(self, case: Case) -> Contender:
        entry = self.catalogue.ops[case.op].implementations[case.implementation]
        assignment = self.assignment(case)
        return Contender(self.interpreters, assignment, self.settings.timeout, entry.third_party)


def prepare(project: Project, settings: Settings, interpreters: Interpreters) -> Plan:
    """A plan that knows the project's ops, and has no cases yet."""
    return Plan(project, settings, interpreters, discover(interpreters, project, settings.timeout))
