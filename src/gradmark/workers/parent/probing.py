"""Steps a worker through the probes. A crash or a hang costs one probe, and is a finding."""

from collections.abc import Sequence
from functools import partial

from gradmark.model.findings import Finding
from gradmark.workers.parent.discovery import ask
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
) -> list[Finding]:
    findings: list[Finding] = []
    remaining = list(probes)
    while remaining:
        probe, where = "", ""
        with Worker(fork_servers, slot) as worker:
            call = partial(worker.call, timeout=max(timeout, MIN_BUILD_TIMEOUT))
            try:
                job = "gradmark.workers.child.check_job:CheckJob"
                worker.load(job, spec, timeout=timeout, doing="loading")
                first_call_s = call(
                    "begin",
                    remaining,
                    timeout=timeout,
                    doing="in its first call",
                )
                limit = max(MIN_TRIAL_TIMEOUT, TRIAL_TIMEOUT_IN_FIRST_CALLS * first_call_s)
                limit = timeout if "compile" in probes else min(timeout, limit)
                while step := call("next_step", doing="deriving inputs"):
                    probe, where = step[0], f"On {step[1]}: "
                    if finding := call("run_step", timeout=limit, doing="it ran"):
                        findings.append(finding)
                remaining = []
            except CaseError as error:
                findings.append(Finding(probe or "agreement", error.status, where + error.reason))
                remaining = remaining[remaining.index(probe) + 1 :] if probe else []
    return findings


def probe_names(fork_servers: ForkServerPool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """All probes, and those that run by default."""
    with Worker(fork_servers) as worker:
        ask(worker, "gradmark.workers.child.check_job:ProbeNames")
        every, default = ask(worker, "names")
    return every, default
