"""The commands that ship a set, and check what was shipped."""

import json
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

from rapidfuzz.distance import Prefix
from typer import Exit, Option

from evals import export as exporting
from evals.analysis import best_model
from evals.backends.http import Connection
from evals.cli.display import note, progress_line, say
from evals.cli.flags import Accuracy, Chosen, Folder, Score
from evals.export import server_check
from evals.export.carried import CarriedRecipe
from evals.export.clients import Client, FolderClient, GgufClient, HttpClient
from evals.export.contents import MARGIN
from evals.export.handler_check import verify as replay
from evals.export.ollama import ollama_takes, untaken_parameters
from evals.reports.training_rows import DatasetKind, write_dataset
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder, explained
from evals.store.guard import check_target
from evals.types.options import OPTIONS
from evals.types.sets import is_gguf
from handler_core.errors import RequestError
from handler_core.settings import Settings

LlamaCpp = Annotated[str | None, Option(metavar="DIR", help=OPTIONS["llama_cpp"].help)]


def export(
    folder: Folder,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    to: Annotated[
        Literal["endpoint", "space", "model", "gguf", "ollama", "generation-config"], Option(help="What to make.")
    ] = "endpoint",
    chosen: Chosen = None,
    verify: Annotated[bool, Option("--verify", help="Replay some outputs through the export.")] = False,
    score: Score = None,
    accuracy: Accuracy = None,
    quant: Annotated[
        str | None, Option(metavar="TYPE", help="A GGUF's type, such as Q4_K_M. Without it: the smallest that holds.")
    ] = None,
    margin: Annotated[float | None, Option(min=0, help=f"The score that a GGUF may lose. Default: {MARGIN}.")] = None,
    llama_cpp: LlamaCpp = None,
) -> None:
    """Turn a set into a handler, a Space, a model folder, a GGUF, an Ollama model or a generation config."""
    if verify and to == "generation-config":
        raise RequestError("needs a model or a handler to replay through", "--verify")
    if to not in exporting.GGUF_TARGETS and (quant or llama_cpp or margin is not None):
        raise RequestError("--quant, --margin and --llama-cpp belong to --to gguf and --to ollama.")
    run = StoredRun(RunFolder(folder))
    spec, notes = exporting.choose(run, to, chosen, score, accuracy)
    margin, llama_cpp = MARGIN if margin is None else margin, _llama_cpp(llama_cpp)
    with progress_line(is_resumable=False) as show:
        spec = replace(spec, gguf=exporting.GgufOptions(quant, margin, llama_cpp, note, show))
        own_notes = exporting.export(spec, to, out)
    say(f"Exported the set {spec.chosen.name} to {out}.", "bold")
    for line in notes + own_notes:
        say(line, "yellow" if line.is_finding else "")
    if to in exporting.GGUF_TARGETS and (verify or (to == "ollama" and untaken_parameters(spec))):
        takes = ollama_takes if to == "ollama" else lambda name: True
        _show(_verified(spec, GgufClient(CarriedRecipe(spec), next(out.glob("*.gguf")), takes), margin))
    elif verify and to == "model":
        _show(_verified(spec, FolderClient(CarriedRecipe(spec), out), margin))
    elif verify:
        _replay_through_handler(run, spec, out)
    if not quant and any(line.is_finding for line in own_notes):  # even 16 bits lose the score
        raise Exit(1)


def dataset(
    folder: Folder,
    to: Annotated[
        DatasetKind, Option(help="The rows with corrected references, or rows for TRL's SFTTrainer or DPOTrainer.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file.")],
    chosen: Chosen = None,
) -> None:
    """Write a run's rows as data: corrected by your review, or to train on."""
    if out.exists() or out.suffix.lower() != ".jsonl":
        raise RequestError("should be a .jsonl file that does not exist yet", "--out")
    check_target(out)
    run = StoredRun(RunFolder(folder))
    with explained(out.parent):
        for line in write_dataset(run, to, chosen or best_model(run), out):
            say(line)


def verify(
    folder: Folder,
    endpoint: Annotated[str | None, Option(metavar="URL", help="The server.")] = None,
    model: Annotated[str | None, Option(help="The server's name for the model, or else a GGUF file.")] = None,
    chosen: Chosen = None,
    rows: Annotated[int, Option(min=1, help="How many rows to replay.")] = server_check.ROWS,
    margin: Annotated[float, Option(min=0, help="The drop of the score that near ties may cause.")] = MARGIN,
    llama_cpp: LlamaCpp = None,
    format: Annotated[Literal["text", "json"], Option(help="How to print the result.")] = "text",
) -> None:
    """Check that a live server or a GGUF file answers as a set was evaluated. If not, exit with 1 and say why."""
    if not (endpoint or is_gguf(model)):
        raise RequestError("Name a server with --endpoint URL, or a file with --model FILE.gguf.")
    run = StoredRun(RunFolder(folder))
    spec = exporting.ExportSpec.of(run, chosen or best_model(run))
    carried = CarriedRecipe(replace(spec, gguf=exporting.GgufOptions(llama_cpp=_llama_cpp(llama_cpp))))
    note(f"Replaying the set {spec.chosen.name}")
    client = HttpClient(carried, Connection(endpoint), model) if endpoint else GgufClient(carried, Path(model or ""))
    found = _verified(spec, client, margin, rows)
    if format == "json":
        print(json.dumps(asdict(found), indent=2))
        raise Exit(0 if found.passed else 1)
    _show(found)


def _llama_cpp(given: str | None) -> str | None:
    return Settings.read(llama_cpp=given).llama_cpp


def _verified(
    spec: exporting.ExportSpec, client: Client, margin: float, rows: int = server_check.ROWS
) -> server_check.Verification:
    with closing(client):
        return server_check.Verifier(spec, client, rows).verify(margin)


def _show(found: server_check.Verification) -> None:
    cause = f" The cause: {found.cause}." if found.cause else ""
    say(
        f"{found.same} of {found.of} replayed outputs match the run.{cause}",
        "bold green" if found.passed else "bold red",
    )
    for line in found.evidence:
        say(line)
    if not found.passed:
        raise Exit(1)


def _replay_through_handler(run: StoredRun, spec: exporting.ExportSpec, out: Path) -> None:
    replays = replay(run, spec, out)
    differing = [replayed for replayed in replays if not replayed.is_same]
    say(f"{len(replays) - len(differing)} of {len(replays)} replayed outputs match the run.", "bold")
    for replayed in differing:
        at = Prefix.similarity(replayed.evaluated, replayed.exported)
        was, now = replayed.evaluated[at:][:40], replayed.exported[at:][:40]
        say(f"  case {replayed.case_id}, from character {at}: {was!r} became {now!r}")
    if differing and spec.model.dtype != "float32":
        say("On a GPU or another kind of CPU than the run's, 16-bit logits move a little, and texts may differ.")
    if differing:
        raise Exit(1)
