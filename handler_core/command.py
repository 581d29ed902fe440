"""What the two command lines share."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from handler_core.errors import RequestError
from handler_core.version import __version__


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"Handler Lab {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)]


class StrictCommand(TyperCommand):
    """Refuses a flag that is given twice, of which Click would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=[*args])
        for option, uses in Counter(given).items():
            if uses > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise RequestError("is given twice; keep one", option.opts[0])
        return super().parse_args(ctx, args)
