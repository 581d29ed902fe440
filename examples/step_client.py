"""A client that builds a structure one short line at a time, and rejects the lines that do not fit.

`python -m examples.step_client` runs it twice: asking again blindly, and with a regex, `n` and `avoid`.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import typer

from handler_core import EndpointHandler

TASK = (
    "Build a wall out of bricks. Write one brick a line as <length>x<width> (x,y,z), with every number from 0 to 9. "
    "Bricks must not overlap, and each must rest on the ground or on another brick."
)
START = ["2x4 (0,0,0)\n", "1x2 (4,2,0)\n"]
BRICK = r"([1-4])x([1-4]) \(([0-9]),([0-9]),([0-9])\)\n"
MAX_CALLS_A_LINE = 20

Cell = tuple[int, int, int]


@dataclass
class Build:
    lines: list[str] = field(default_factory=lambda: list(START))
    calls: int = 0
    rejections: int = 0
    repeats: int = 0  # rejections of a line that had been rejected before

    def fits(self, line: str) -> bool:
        cells, taken = cells_of(line), set().union(*map(cells_of, self.lines))
        return not cells & taken and any(z == 0 or (x, y, z - 1) in taken for x, y, z in cells)


def cells_of(line: str) -> set[Cell]:
    if not (brick := re.fullmatch(BRICK, line)):
        return set()
    length, width, x, y, z = map(int, brick.groups())
    return {(x + along, y + across, z) for along in range(length) for across in range(width)}


def build(handler: Callable[[Any], Any], bricks: int, seed: int, *, guided: bool) -> Build:
    state = Build()
    for _ in range(bricks):
        rejected: list[str] = []
        for _ in range(MAX_CALLS_A_LINE):
            state.calls += 1
            parameters = {"max_new_tokens": 12, "stop_strings": ["\n"], "seed": 10_000 * seed + 10 * state.calls}
            if guided:
                parameters |= {"regex": BRICK, "n": 4, "avoid": rejected + state.lines}
            messages = [{"role": "user", "content": TASK}, {"role": "assistant", "content": "".join(state.lines)}]
            if accept_one(state, handler({"inputs": messages, "parameters": parameters}), rejected):
                break
        else:
            break
    return state


def accept_one(state: Build, replies: list[dict[str, str]], rejected: list[str]) -> bool:
    before = set(rejected)
    for line in (reply["generated_text"] for reply in replies):
        if state.fits(line):
            state.lines.append(line)
            return True
        state.rejections += 1
        state.repeats += line in before
        rejected.append(line)
    return False


def main(model: str = "", bricks: int = 8, builds: int = 3) -> None:
    handler = EndpointHandler(model, profile="continuation")
    for guided in (False, True):
        started = time.perf_counter()
        done = [build(handler, bricks, seed, guided=guided) for seed in range(builds)]
        placed = sum(len(result.lines) - len(START) for result in done)
        calls, rejections, repeats = (
            sum(getattr(result, name) for result in done) for name in ("calls", "rejections", "repeats")
        )
        print(
            f"{'guided' if guided else 'blind'}: {placed} of {bricks * builds} bricks in {calls} calls and "
            f"{time.perf_counter() - started:.0f} s; {rejections} rejections, {repeats} of a line from an earlier call"
        )


if __name__ == "__main__":
    typer.run(main)
