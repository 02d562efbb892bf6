"""From suites and filters to the cases that will run, and why the others will not."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradmark.analysis.comparing import absent
from gradmark.execution.cluster import Cluster
from gradmark.execution.contender import Contender, IsolatedContender
from gradmark.execution.discovery import discover, survey
from gradmark.execution.interpreters import Interpreters
from gradmark.execution.protocol import Assignment
from gradmark.loading.machine import has_glibc, memory_bytes, usable_cpus
from gradmark.loading.project import Project
from gradmark.loading.selection import Selection
from gradmark.loading.settings import Settings
from gradmark.loading.sources import Parcel, pack
from gradmark.loading.suites import Suite, expand
from gradmark.vocabulary.case import Case
from gradmark.vocabulary.catalogue import Catalogue, OpFile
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
    cluster: Cluster | None = None  # where its cases are measured, if not here
    parcel: Parcel | None = None  # the project, packed for the cluster

    def with_suites(self, suites: list[Suite], selection: Selection) -> "Plan":
        plan = self.with_cases(selection.apply(expand(suites, self.catalogue)))
        return replace(plan, suites=tuple(suite.name for suite in suites))

    def with_cases(self, cases: Sequence[Case]) -> "Plan":
        return replace(self.with_devices(case.device for case in cases), cases=tuple(cases))

    def with_devices(self, devices: Iterable[str]) -> "Plan":
        facts, obstacles = survey(self.interpreters, devices)
        facts["machine"] = machine_label(self.settings, facts)
        facts["allocator"] = self.settings.allocator if has_glibc() else "system"
        facts["seed"] = str(self.settings.seed)
        if "gpu" in facts:
            facts["l2"] = self.settings.l2
        facts = {key: self.project.without_private_paths(text) for key, text in facts.items()}
        return replace(self, environment=facts, device_obstacles=obstacles)

    def on_cluster(self, cluster: Cluster | None) -> "Plan":
        parcel = pack(self.project, self.settings.store) if cluster else None
        return replace(self, cluster=cluster, parcel=parcel)

    def foregone(self, case: Case) -> Measurement | None:
        """The record of a case that cannot start."""
        broken = self.catalogue.broken_home(case.op)
        if broken := broken or self.catalogue.broken_extension(case.op, case.implementation):
            return self.unmeasured(case, Status.ERROR, str(broken))
        op = self.catalogue.ops.get(case.op)
        entry = op.implementations.get(case.implementation) if op else None
        known = op.known_params if op else None
        if entry is None or (known is not None and not known >= {*case.params.values}):
            return absent(case)  # the case comes from another revision
        reason = self.device_obstacles[case.device] or entry.obstacle(case.dtype, case.device)
        if not reason and case.threads > len(usable_cpus()):
            reason = f"needs {case.threads} CPUs, and {len(usable_cpus())} can be used here"
        if reason:
            return self.unmeasured(case, Status.SKIPPED, reason)
        review = self._review_of(case)
        if review and review.status is Status.WRONG:
            return Measurement(case, Status.WRONG, review.gist, entry.third_party)
        return None

    def unmeasured(self, case: Case, status: Status, reason: str) -> Measurement:
        op = self.catalogue.ops.get(case.op)
        entry = op.implementations.get(case.implementation) if op else None
        reason = self.project.without_private_paths(reason)
        return Measurement(case, status, reason, bool(entry and entry.third_party))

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
        return Assignment(
            self.project,
            files,
            case,
            self.settings.seed,
            pin_allocator=self.settings.allocator == "pinned",
            flush_l2=self.settings.l2 == "flush",
            memory_limit=self.settings.memory_limit or memory_bytes() // 2,
        )

    def contender(self, case: Case) -> Contender:
        entry = self.catalogue.ops[case.op].implementations[case.implementation]
        assignment = self.assignment(case)
        return IsolatedContender(
            self.interpreters, assignment, self.settings.timeout, entry.third_party
        )


def prepare(
    project: Project, settings: Settings, interpreters: Interpreters, files: Sequence[OpFile] = ()
) -> Plan:
    """A plan that knows the project's ops and those in `files`, and has no cases yet."""
    catalogue = discover(interpreters, project, settings.timeout, files)
    return Plan(project, settings, interpreters, catalogue)


def machine_label(settings: Settings, environment: Environment) -> str:
    return os.environ.get("GRADMARK_MACHINE") or settings.machine or environment["machine"]
