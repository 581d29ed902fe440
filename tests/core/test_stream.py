import asyncio

import pytest

from handler_core.engine.types import Chunk, Finish, Request
from handler_core.params import Params
from handler_core.stream import Stream


@pytest.mark.parametrize("paused", [False, True], ids=["waiting", "between batches"])
@pytest.mark.parametrize("loop_turns", range(4))
def test_a_reader_is_cancelled_even_as_a_chunk_arrives(paused, loop_turns):
    submissions = []
    stream = Stream(submissions.append, lambda reply: None, raises=True)
    stream.add([Request([1], Params(), seed=0)] * 2)

    async def read():
        async for _ in stream.batches(pause=60, heartbeat=60):
            pass

    async def cancel_after_a_chunk():
        if paused:
            submissions[0].recipient.emit(Chunk(0, "a"))
        reader = asyncio.create_task(read())
        await asyncio.sleep(0.01)
        submissions[0].recipient.emit(Chunk(1, finish=Finish("stop")))
        for _ in range(loop_turns):
            await asyncio.sleep(0)
        reader.cancel()
        await asyncio.wait([reader], timeout=1)
        return reader.cancelled()

    assert asyncio.run(cancel_after_a_chunk())
