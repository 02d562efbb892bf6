"""`gradmark doctor`."""

from gradmark.cli import options
from gradmark.cli.output import print_json


def doctor(json: options.Json = False) -> None:
    """Report what could spoil a measurement on this machine, with advice.

    Example: gradmark doctor
    """
    from gradmark.execution.discovery import survey
    from gradmark.execution.interpreters import Interpreters
    from gradmark.presentation.console import say
    from gradmark.workflows.doctor import observe

    with Interpreters(1) as interpreters:
        environment, _ = survey(interpreters, [])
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
