"""`python -m evals`, installed as `handler-eval`. Exit codes: 0 done, 1 a check failed, 2 an error, 130 stopped."""

import signal
import sys

from handler_core.errors import HandlerError
from handler_core.process import own_process
from handler_core.wording import as_flag


def main() -> None:
    own_process()
    from evals.cli import app  # only now, so that its imports are quick

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except HandlerError as error:
        print(f"Error: {error.worded(as_flag)}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
