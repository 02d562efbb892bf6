"""Steps a worker through the probes. A crash or a hang costs one probe, and is a finding."""

from collections.abc import Sequence

from gradmark.model.findings import Finding
from gradmark.workers import requests
from gradmark.workers.parent.discovery import ask
from gradmark.workers.parent.fork_server_pool import ForkServerPool
from gradmark.workers.parent.worker import MIN_BUILD_TIMEOUT, Worker
from gradmark.workers.protocol import CaseError, CaseSpec, ProbeNames

# A trial is about as large as the first call, but may have to compile for a new dtype.
MIN_TRIAL_TIMEOUT = 20.0
TRIAL_TIMEOUT_IN_FIRST_CALLS = 50


def run_probes(
    fork_servers: ForkServerPool,
    slot: int,
    spec: CaseSpec,
    probes: Sequence[str],
    timeout: float,
) -> list[Finding]:
    findings: list[Finding] = []
    remaining = list(probes)
    while remaining:
        probe, where = "", ""
        with Worker(fork_servers, slot) as worker:
            try:
                worker.call(requests.OpenCheck(spec), timeout)
                first_call_s = worker.call(requests.BeginProbes(tuple(remaining)), timeout)
                limit = max(MIN_TRIAL_TIMEOUT, TRIAL_TIMEOUT_IN_FIRST_CALLS * first_call_s)
                limit = timeout if "compile" in probes else min(timeout, limit)
                while trial := worker.call(requests.NextTrial(), max(timeout, MIN_BUILD_TIMEOUT)):
                    probe, where = trial.probe, f"On {trial.description}: "
                    if finding := worker.call(requests.RunTrial(), limit):
                        findings.append(finding)
                remaining = []
            except CaseError as error:
                findings.append(Finding(probe or "agreement", error.status, where + error.reason))
                remaining = remaining[remaining.index(probe) + 1 :] if probe else []
    return findings


def probe_names(fork_servers: ForkServerPool) -> ProbeNames:
    with Worker(fork_servers) as worker:
        return ask(worker, requests.ListProbes())
