"""The options that several commands share. Each is None unless it is given, so that a config file's value stands."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from evals.backends.http import KEY_VARIABLE
from evals.scorers import BUILT_IN
from evals.types.spec import AnswerAs as AnswerForm


def _in_panel(panel: str) -> Any:
    return lambda help, *names, **others: Option(*names, help=help, rich_help_panel=panel, show_default=False, **others)


_reading, _recipe, _model = map(_in_panel, ("Reading the file", "For every set", "The model"))
_stopping = _in_panel("Stopping early")

Folder = Annotated[Path, Argument(help="A run folder.", show_default=False)]
Score = Annotated[str | None, Option(help="The score to judge by. Default: the run's first.")]
Baseline = Annotated[str | None, Option(help="The set to compare against. Default: the first.")]

Data = Annotated[
    str | None, Argument(metavar="FILE", help="A data file, a dataset's Hub id or folder, `example` or `general`.")
]
Config = Annotated[Path | None, Option(help="A YAML or TOML file with the keys of `evaluate`. Flags win.")]
Out = Annotated[Path | None, Option(help="The run folder. What it already holds is not generated again.")]
Seed = Annotated[int | None, Option(min=0, help="The seeds of all outputs derive from this one. Default: 0.")]
Scorers = Annotated[
    list[str] | None,
    Option(
        "--scorer",
        help=f"{', '.join(BUILT_IN)}, regex:PATTERN, judge:RUBRIC, pairwise or FILE.py:FUNCTION. "
        "Repeatable; the first decides. Default: the run's own, or else `auto`, which chooses from the file.",
    ),
]
RunTests = Annotated[
    bool | None, Option("--run-tests", help="Run the model's code against the file's tests, on this machine.")
]
Judge = Annotated[str | None, Option(metavar="MODEL_OR_URL", help="Judges the replies. A server's model: URL#NAME.")]
Train = Annotated[str | None, Option(metavar="FILE", help="The training data. Test rows that stand in it are named.")]

UntilSure = Annotated[bool | None, _stopping("Drop sets once they are beaten, and stop when sure.", "--until-sure")]
Margin = Annotated[float | None, _stopping("Sets that differ by less count as equal. Default: 0.02.", min=0)]
Budget = Annotated[int | None, _stopping("Stop after about so many generated tokens.", min=1)]

Limit = Annotated[int | None, _reading("Only the first N prompts.", min=1)]
PromptField = Annotated[str | None, _reading("The field that holds the prompt.")]
ReferenceField = Annotated[str | None, _reading("The field that holds the right answer.")]
IdField = Annotated[str | None, _reading("The field that names a row.")]
AnswerAs = Annotated[AnswerForm | None, _reading("What a multiple-choice answer is, where the file leaves it open.")]
Split = Annotated[str | None, _reading("A dataset's split, a workbook's sheet, or a list in a JSON object.")]
Subset = Annotated[str | None, _reading("A dataset's subset, such as `main`.")]
SkipBadRows = Annotated[bool | None, _reading("Go on without rows that cannot be read.", "--skip-bad-rows")]

Common = Annotated[list[str] | None, _recipe("k=v,k=v that every set starts from. Repeatable.")]
Template = Annotated[str | None, _recipe(r"Build the prompt from fields: 'Q: {question}\nA:'.")]
System = Annotated[str | None, _recipe("A system prompt, in the place of the rows' own. For none: --common system=")]
Shots = Annotated[str | None, _recipe("Few-shot examples: N of the data's rows, which are left out, or FILE[:N].")]
Prefill = Annotated[str | None, _recipe("The start of every reply.")]
Mode = Annotated[Literal["auto", "chat", "raw"] | None, _recipe("Send prompts as chat or as raw text.")]

Model = Annotated[str | None, _model("A Hub id or a folder; with --endpoint, the server's name for it.")]
Revision = Annotated[str | None, _model("The model's branch, tag or commit.")]
Base = Annotated[str | None, _model("For an adapter: a base model in the place of the one that it names.")]
Adapters = Annotated[list[str] | None, _model("NAME=ID_OR_DIR, which a set picks as adapter=NAME.", "--adapter")]
Dtype = Annotated[str | None, _model("auto, float32, bfloat16 or float16.")]
Quantization = Annotated[str | None, _model("int8, or 4bit as QLoRA trains.")]
Profile = Annotated[str | None, _model("The handler profile whose defaults apply: a name or a file.")]
Endpoint = Annotated[str | None, _model(f"A server's URL (…/v1 for OpenAI's API). Key: {KEY_VARIABLE}.")]
Concurrency = Annotated[int | None, _model("Requests at one time to an endpoint. Default: 8.", min=1)]
Ray = Annotated[str | None, _model("A Ray cluster's address, or `local`.")]
Workers = Annotated[int | None, _model("Engines on the cluster. Default: one a GPU, else by CPUs.", min=1)]
