"""python -m benchmarks.waiting URL: how long a chat waits for its first token while an eval fills the app."""

import time
from statistics import median

import httpx
import typer
from gradio_client import Client

from benchmarks.workloads import PROSE


def main(url: str, chats: int = 12) -> None:
    prompts = [f"Customer {number} wrote: {PROSE[:300]} Reply to them." for number in range(500)]
    sets = {f"t{value}": {"temperature": value, "max_new_tokens": 64} for value in (0.5, 0.8, 1.1)}
    job = Client(url, verbose=False).submit(prompts, sets, api_name="/evaluate")
    waits = []
    for number in range(chats):
        time.sleep(2)
        body = {"messages": [{"role": "user", "content": f"Tell me about the number {number}."}], "stream": True}
        started = time.perf_counter()
        with httpx.stream("POST", f"{url.rstrip('/')}/v1/chat/completions", json=body, timeout=60) as response:
            next(response.raise_for_status().iter_lines())
            waits.append(time.perf_counter() - started)
    if job.done():
        raise SystemExit(f"The eval ended before the chats did: {job.exception() or 'it was too short'}")
    job.cancel()
    print(f"First token of {chats} chats: median {median(waits):.2f} s, longest {max(waits):.2f} s.")


if __name__ == "__main__":
    typer.run(main)
