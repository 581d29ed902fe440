"""The command line: all its commands, as one app."""

import typer

from evals.cli import applying, generating, reviewing, shipping
from handler_core.command import StrictCommand, Version

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def options(version: Version = False) -> None:
    """Replay prompts under several models, prompts and parameters, and find out which is better."""


for command in (
    *(generating.cases, generating.run, generating.checkpoints, generating.tune),
    *(reviewing.report, reviewing.compare, reviewing.rescore),
    *(shipping.export, shipping.verify, shipping.dataset),
    applying.apply,
):
    app.command(cls=StrictCommand)(command)
