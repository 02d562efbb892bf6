"""Steps a worker through the probes. A crash or a hang costs one probe, and is a finding."""

from collections.abc import Sequence

from gradmark.model.findings import Finding
from gradmark.workers import requests
from gradmark.workers.parent.fork_server_pool import ForkServerPool
from gradmark.workers.parent.worker import MIN_BUILD_TIMEOUT, Worker
from gradmark.workers.protocol import CaseError, CaseSpec

# A trial is about as large as the first call, but may have to compile for a new dtype.
MIN_TRIAL_TIMEOUT = 20.0
TRIAL_TIMEOUT_IN_FIRST_CALLS = 50


def run_probes(
    fork_servers: ForkServerPool,
    slot: int,
    spec: CaseSpec,
    probes: Sequence[str],
    timeout: float,
) -> tuple[list[Finding], set[str]]:
    """The findings, and the probes that had a trial."""
    probes_run: set[str] = set()
    findings: list[Finding] = []
    remaining = list(probes)
    while remaining:
        probe, where = "", ""
        with Worker(fork_servers, slot) as worker:
            try:
                worker.call(requests.OpenCheck(spec), timeout)
                first_call_s = worker.call(requests.BeginProbes(tuple(remaining)), timeout)
                caveats = worker.call(requests.ListCaveats(), timeout)
                findings += [each for each in caveats if each not in findings]
                limit = max(MIN_TRIAL_TIMEOUT, TRIAL_TIMEOUT_IN_FIRST_CALLS * first_call_s)
                limit = timeout if "compile" in probes else min(timeout, limit)
                while trial := worker.call(requests.NextTrial(), max(timeout, MIN_BUILD_TIMEOUT)):
                    probe, where = trial.probe, f"On {trial.description}: "
                    probes_run.add(probe)
                    if finding := worker.call(requests.RunTrial(), limit):
                        findings.append(finding)
                remaining = []
            except CaseError as error:
                findings.append(Finding(probe or "agreement", error.status, where + error.reason))
                remaining = remaining[remaining.index(probe) + 1 :] if probe else []
    return findings, probes_run
