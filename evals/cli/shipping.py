"""The commands that ship a set, and check what was shipped."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from rapidfuzz.distance import Prefix
from typer import Exit, Option

from evals import export as exporting
from evals.analysis.recommendation import recommend
from evals.cli.display import note, say
from evals.cli.flags import Accuracy, Chosen, Folder, Score
from evals.export import server_check
from evals.export.carried import CarriedRecipe
from evals.export.clients import FolderClient, HttpClient
from evals.export.handler_check import verify as replay
from evals.export.ollama import ollama_takes, untaken_parameters
from evals.reports.training_rows import DatasetKind, write_dataset
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder, explained
from evals.store.guard import check_target
from handler_core.errors import RequestError


def export(
    folder: Folder,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    to: Annotated[
        Literal["endpoint", "space", "model", "ollama", "generation-config"], Option(help="What to make.")
    ] = "endpoint",
    chosen: Chosen = None,
    verify: Annotated[bool, Option("--verify", help="Replay some outputs through the export.")] = False,
    score: Score = None,
    accuracy: Accuracy = None,
) -> None:
    """Turn a set into a handler, a Space, a model folder, an Ollama model or a generation config."""
    if verify and to == "generation-config":
        raise RequestError("needs a model or a handler to replay through", "--verify")
    run = StoredRun(RunFolder(folder))
    spec, notes = exporting.choose(run, to, chosen, score, accuracy)
    notes += exporting.export(spec, to, out)
    say(f"Exported the set {spec.chosen.name} to {out}.", "bold")
    for line in notes:
        say(line, "yellow" if line.is_finding else "")
    if to == "ollama" and (verify or untaken_parameters(spec)):
        _show(server_check.Verifier(spec, FolderClient(CarriedRecipe(spec), out, ollama_takes)).verify())
    elif verify and to == "model":
        _show(server_check.Verifier(spec, FolderClient(CarriedRecipe(spec), out)).verify())
    elif verify:
        _replay_through_handler(run, spec, out)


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
        for line in write_dataset(run, to, chosen or recommend(run).leader, out):
            say(line)


def verify(
    folder: Folder,
    endpoint: Annotated[str, Option(metavar="URL", help="The server. For OpenAI's API, it ends in /v1.")],
    model: Annotated[str | None, Option(help="The server's name for the model.")] = None,
    chosen: Chosen = None,
    rows: Annotated[int, Option(min=1, help="How many rows to replay.")] = server_check.ROWS,
    margin: Annotated[
        float, Option(min=0, help="The drop of the score that near ties may cause.")
    ] = server_check.MARGIN,
    format: Annotated[Literal["text", "json"], Option(help="How to print the result.")] = "text",
) -> None:
    """Check that a live server answers as a set was evaluated. If not, exit with 1 and say why."""
    run = StoredRun(RunFolder(folder))
    spec = exporting.ExportSpec.of(run, chosen or recommend(run).leader)
    note(f"Replaying the set {spec.chosen.name}")
    found = server_check.Verifier(spec, HttpClient(CarriedRecipe(spec), endpoint, model), rows).verify(margin)
    if format == "json":
        print(json.dumps(asdict(found), indent=2))
        raise Exit(0 if found.passed else 1)
    _show(found)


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
