"""The commands that ship a set, and check what was shipped."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

from rapidfuzz.distance import Prefix
from typer import Exit, Option

from evals import export as exporting
from evals.analysis.confidence import automation
from evals.analysis.recommendation import findings_on, recommend, set_to_ship
from evals.analysis.results import Results
from evals.backends.loader import BackendLoader
from evals.cli.display import note, say, show_findings
from evals.cli.options import Accuracy, Chosen, Folder, Score
from evals.context import EvalContext
from evals.export import live
from evals.export.carried import CarriedRecipe
from evals.export.clients import Client, FolderClient, HttpClient
from evals.export.ollama import ollama_takes, untaken_parameters
from evals.export.verify import verify as replay
from evals.reports.datasets import Kind, write_dataset
from evals.store.folder import RunFolder, explained
from evals.store.guard import check_target
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import as_flag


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
    results = Results(RunFolder(folder), as_flag)
    if not chosen:
        recommendation = set_to_ship(results, score)
        chosen = recommendation.leader
        say(recommendation.sentence)
    spec = exporting.ExportSpec.of(results, chosen)
    if accuracy is not None:
        if to not in ("endpoint", "space"):
            raise RequestError("needs our handler, which only the targets endpoint and space have", "--accuracy")
        found = automation(results, chosen, results.score_named(score), accuracy)
        if found.threshold is None:
            raise RequestError(found.message)
        say(found.message)
        spec = replace(spec, abstain_below=found.threshold)
    check_target(out)
    notes = exporting.export(spec, to, out)
    say(f"Exported the set {chosen} to {out}.", "bold")
    for remark in notes:
        say(remark.worded(as_flag))
    show_findings(findings_on(results, chosen, score))
    if to == "ollama" and (verify or untaken_parameters(spec)):
        _show(_verified(spec, results, FolderClient(CarriedRecipe(spec), out, ollama_takes)))
    elif verify and to == "model":
        _show(_verified(spec, results, FolderClient(CarriedRecipe(spec), out)))
    elif verify:
        _replay_through_handler(results, spec, out)


def dataset(
    folder: Folder,
    to: Annotated[Kind, Option(help="The rows with corrected references, or rows for TRL's SFTTrainer or DPOTrainer.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file.")],
    chosen: Chosen = None,
) -> None:
    """Write a run's rows as data: corrected by your review, or to train on."""
    if out.exists() or out.suffix.lower() != ".jsonl":
        raise RequestError("should be a .jsonl file that does not exist yet", "--out")
    check_target(out)
    results = Results(RunFolder(folder), as_flag)
    with explained(out.parent):
        for line in write_dataset(results, to, chosen or recommend(results).leader, out):
            say(line)


def verify(
    folder: Folder,
    endpoint: Annotated[str, Option(metavar="URL", help="The server. For OpenAI's API, it ends in /v1.")],
    model: Annotated[str | None, Option(help="The server's name for the model.")] = None,
    chosen: Chosen = None,
    rows: Annotated[int, Option(min=1, help="How many rows to replay.")] = live.ROWS,
    margin: Annotated[float, Option(min=0, help="The drop of the score that near ties may cause.")] = live.MARGIN,
    format: Annotated[Literal["text", "json"], Option(help="How to print the result.")] = "text",
) -> None:
    """Check that a live server answers as a set was evaluated. If not, exit with 1 and say why."""
    results = Results(RunFolder(folder), as_flag)
    spec = exporting.ExportSpec.of(results, chosen or recommend(results).leader)
    note(f"Replaying the set {spec.chosen.name}")
    found = _verified(spec, results, HttpClient(CarriedRecipe(spec), endpoint, model), rows, margin)
    if format == "json":
        print(json.dumps(asdict(found), indent=2))
        raise Exit(0 if found.passed else 1)
    _show(found)


def _verified(
    spec: exporting.ExportSpec, results: Results, client: Client, rows: int = live.ROWS, margin: float = live.MARGIN
) -> live.Verification:
    context = EvalContext(BackendLoader(Spec(data=[])), results.folder)
    return live.Verifier(spec, client, context, rows).verify(margin)


def _show(found: live.Verification) -> None:
    cause = f" The cause: {found.cause}." if found.cause else ""
    say(
        f"{found.same} of {found.of} replayed outputs match the run.{cause}",
        "bold green" if found.passed else "bold red",
    )
    for line in found.evidence:
        say(line)
    if not found.passed:
        raise Exit(1)


def _replay_through_handler(results: Results, spec: exporting.ExportSpec, out: Path) -> None:
    replays = replay(results, spec, out)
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
