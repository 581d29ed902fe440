"""`python -m evals`, installed as `handler-eval`. Exit codes: 0 done, 1 a check failed, 2 an error, 130 stopped."""

import signal
import sys

import typer

from evals.cli import applying, generating, reviewing, shipping
from handler_core.command import StrictCommand, Version
from handler_core.errors import HandlerError
from handler_core.process import own_process
from handler_core.wording import as_flag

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


def main() -> None:
    own_process()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except HandlerError as error:
        print(f"Error: {error.worded(as_flag)}", file=sys.stderr)
        sys.exit(2)
