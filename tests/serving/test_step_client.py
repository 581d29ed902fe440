from functools import partial

from examples.step_client import START, build
from handler_core.serving.handler import handle
from tests.serving.test_handler import as_profile


def test_the_guided_client_builds_without_repeating_a_rejected_line(smol):
    built = build(partial(handle, as_profile(smol, "continuation")), 2, 0, guided=True)
    assert len(built.lines) == len(START) + 2 and built.repeats == 0
