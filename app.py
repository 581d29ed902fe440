"""Handler Lab's app: `python app.py`, installed as `handler-lab`."""

import gc
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from handler_core.command import StrictCommand, Version
from handler_core.errors import HandlerError
from handler_core.extras import require
from handler_core.process import own_process
from handler_core.settings import Settings, on_zero_gpu
from handler_core.wording import as_flag


def serve(
    model: Annotated[str | None, Option(help="A Hub id or a folder: a model, an adapter or a training.")] = None,
    adapter: Annotated[list[str] | None, Option(help="NAME=ID_OR_DIR, a LoRA adapter to offer. Repeatable.")] = None,
    base: Annotated[str | None, Option(help="For an adapter: a base in the place of the one it names.")] = None,
    draft: Annotated[str | None, Option(help="A small model with the same tokenizer, to speed up replies.")] = None,
    profile: Annotated[str | None, Option(help="A built-in profile's name, or a profile file.")] = None,
    dtype: Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.")] = None,
    quantization: Annotated[str | None, Option(help="int8, or 4bit as QLoRA trains.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on. Default: loopback.")] = None,
    port: Annotated[int | None, Option(help="Default: 7860.")] = None,
    share: Annotated[bool | None, Option("--share", help="Open Gradio's public tunnel, in public mode.")] = None,
    version: Version = False,
) -> None:
    """Serve a model in the browser and over HTTP. Every setting is also a HANDLER_<NAME> variable."""
    require("gradio", "app", "The app", version="6")
    settings = Settings.read(
        model=model,
        base=base,
        adapters=adapter,
        draft=draft,
        profile=profile,
        dtype=dtype,
        quantization=quantization,
        host=host,
        port=port,
        share=share,
    )
    print(f"Loading {settings.model}", flush=True)
    if on_zero_gpu():
        import spaces  # noqa: F401  It must come before anything touches CUDA.
    from evals.store.trainer_folder import with_checkpoints
    from handler_core.core import Core
    from playground.server import serving

    core = Core(with_checkpoints(settings))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving(core) as url, suppress(KeyboardInterrupt):
        gc.freeze()  # or each full collection walks all of torch and Gradio, while every reply waits
        print(f"Serving on {url}", flush=True)
        while True:
            time.sleep(3600)


def main() -> None:
    own_process()
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    command.command(cls=StrictCommand)(serve)
    try:
        command()
    except HandlerError as error:
        sys.exit(f"Error: {error.worded(as_flag)}")


if __name__ == "__main__":
    main()
