import asyncio

from playground.transcript.display import last_turn_html
from playground.transcript.generation import generate_turn
from playground.transcript.turns import RAW, Setup, Transcript, Turn
from tests.helpers import assert_drained
from tests.models import tiny_core


def test_a_reply_shows_as_stopped_before_its_writer_has_woken():
    core, transcript = tiny_core(), Transcript()

    async def stop_midway():
        async for _ in generate_turn(core, transcript, (Turn(RAW, "a"),), Setup(), {"panel": {"ignore_eos": True}}, {}):
            assert "writing…" in last_turn_html(core, transcript, "", formatted=False)
            transcript.stop()
            assert "stopped" in last_turn_html(core, transcript, "", formatted=False)

    asyncio.run(stop_midway())
    assert transcript.last_step.reply.finish is None
    assert_drained(core)
