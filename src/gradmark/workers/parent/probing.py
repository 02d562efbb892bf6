"""Steps a worker through the probes. A crash or a hang costs one probe, and is a finding."""

from dataclasses import dataclass, field, replace

from gradmark.model.findings import Finding
from gradmark.workers import requests
from gradmark.workers.parent.fork_server_pool import ForkServerPool
from gradmark.workers.parent.worker import MIN_BUILD_TIMEOUT, Worker
from gradmark.workers.protocol import CaseError, CaseSpec

# A trial is about as large as the first call, but may have to compile for a new dtype.
MIN_TRIAL_TIMEOUT = 20.0
TRIAL_TIMEOUT_IN_FIRST_CALLS = 50


@dataclass
class Probed:
    findings: list[Finding] = field(default_factory=list)
    probes_run: set[str] = field(default_factory=set)  # those that had a trial
    power: float | None = None


def run_probes(
    fork_servers: ForkServerPool,
    slot: int,
    spec: CaseSpec,
    begin: requests.BeginProbes,
    timeout: float,
) -> Probed:
    probed, remaining = Probed(), begin.probes
    while remaining:
        probe, where = "", ""
        with Worker(fork_servers, slot) as worker:
            try:
                worker.call(requests.OpenCheck(spec), timeout)
                first_call_s = worker.call(replace(begin, probes=remaining), timeout)
                if not probed.probes_run:
                    coverage = worker.call(requests.FindCoverage(), timeout)
                    probed.findings += coverage.caveats
                    probed.power = coverage.power
                limit = max(MIN_TRIAL_TIMEOUT, TRIAL_TIMEOUT_IN_FIRST_CALLS * first_call_s)
                # On a card, each new shape or dtype may be compiled and tuned afresh.
                may_compile = "compile" in begin.probes or spec.case.device != "cpu"
                limit = timeout if may_compile else min(timeout, limit)
                while trial := worker.call(requests.NextTrial(), max(timeout, MIN_BUILD_TIMEOUT)):
                    probe, where = trial.probe, f"On {trial.description}: "
                    probed.probes_run.add(probe)
                    finding = worker.call(requests.RunTrial(), timeout if trial.is_large else limit)
                    probed.findings += [finding] if finding else []
                remaining = ()
            except CaseError as error:
                finding = Finding(probe or "agreement", error.status, where + error.reason)
                probed.findings.append(finding)
                remaining = remaining[remaining.index(probe) + 1 :] if probe else ()
    return probed
