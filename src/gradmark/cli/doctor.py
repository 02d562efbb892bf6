"""`gradmark doctor`."""

from gradmark.cli import options
from gradmark.cli.output import print_json


def doctor(json: options.Json = False) -> None:
    """Report what could spoil a measurement on this machine, with advice.

    Example: gradmark doctor
    """
    from gradmark.report.terminal.console import say
    from gradmark.system.doctor import observe
    from gradmark.workers.parent.discovery import describe_machine_and_devices
    from gradmark.workers.parent.fork_server_pool import ForkServerPool

    with ForkServerPool(1) as fork_servers:
        environment, _ = describe_machine_and_devices(fork_servers, [])
    observations = observe(environment)
    if json:
        print_json(
            {"topic": each.topic, "fact": each.fact, "advice": each.advice} for each in observations
        )
        return
    for each in observations:
        say((f"{each.topic:11}", "bold"), each.fact)
        if each.advice:
            say((f"{'':11}{each.advice}", "yellow"))
