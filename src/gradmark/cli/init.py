"""`gradmark init`."""

from pathlib import Path


def init() -> None:
    """Add a small working op, a suite, settings and ignore rules. Nothing is overwritten.

    Example: gradmark init && gradmark run
    """
    from gradmark.config.scaffold import scaffold
    from gradmark.report.terminal.console import say

    for verb, name in scaffold(Path.cwd()):
        say((f"{verb:>9} ", "dim" if verb == "kept" else "green"), name)
    say("Next: `gradmark run` times it, and `gradmark check` probes its gradients.")
