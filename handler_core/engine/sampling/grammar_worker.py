"""Compiles each grammar once on trial. One that is too deep or too slow ends this process, and not the server."""

import json
import signal
import sys
import threading

import llguidance

_CPU_SECONDS = 0.5
_STACK_BYTES = 2**21  # less than any thread of the server has


def _end_after(seconds: float) -> None:
    if hasattr(signal, "ITIMER_PROF"):  # without it, only the server's own timeout holds
        signal.setitimer(signal.ITIMER_PROF, seconds)


def main() -> None:
    tokenizer = llguidance.LLTokenizer("byte")
    print("ready", flush=True)
    for line in sys.stdin:
        _end_after(_CPU_SECONDS)
        llguidance.LLMatcher(tokenizer, json.loads(line), log_level=0).compute_logit_bias()
        _end_after(0)
        print("true", flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=main).start()
