"""The process behind `symbolic.py`. For each line of a reply and its references, it prints one line of the result."""

import json
import os
import re
import signal
import sys
from contextlib import suppress
from typing import Any


def main() -> None:
    from math_verify import parse, verify

    # Without signals it would start a process for each timeout, which fails. Our own timeout is then the only one.
    seconds = 5 if os.name == "posix" and hasattr(signal, "SIGALRM") else None

    def read(text: str, is_formula: bool) -> Any:
        """math-verify finds LaTeX only between delimiters, and would take the 2 out of a bare 2x."""
        return parse(
            f"${text.strip().rstrip('.')}$" if is_formula and not re.search(r"\$|\\boxed|\\[(\[]", text) else text,
            parsing_timeout=seconds,
        )

    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    print("ready", flush=True)
    for line in sys.stdin:
        text, references = json.loads(line)
        replied = read(text, _is_formula(text))
        wanted = [
            each
            for reference in references
            if (each := read(reference, len(reference.split()) < 2 or _is_formula(reference)))
        ]
        is_equal = any(verify(expected, replied, timeout_seconds=seconds) for expected in wanted) if wanted else None
        print(json.dumps([is_equal, str(replied[-1]) if replied else ""]), flush=True)


def _is_formula(text: str) -> bool:
    """Tell whether a text has no words apart from LaTeX's own."""
    return not re.search(r"[A-Za-z]{3}|\n\S|####", re.sub(r"\\text\{[^{}]*\}|\\[A-Za-z]+", "", text.strip()))


if __name__ == "__main__":
    main()
