"""The options that several commands share. Each is None unless it is given, so that a config file's value stands."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from evals.scorers import BUILT_IN
from evals.types.mapping import AnswerAs
from evals.types.spec import KEY_VARIABLE

Options = dict[str, Any]  # each name to its annotation
Command = Callable[..., None]


def with_options(*groups: Options) -> Callable[[Command], Command]:
    """Adds the options to a command, after its own. It gets them as keywords."""

    def extended(command: Command) -> Command:
        signature = inspect.signature(command)
        *parameters, _keywords = signature.parameters.values()
        for name, annotation in (option for group in groups for option in group.items()):
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return extended


def _in_panel(panel: str) -> Any:
    return lambda help, *names, **others: Option(*names, help=help, rich_help_panel=panel, show_default=False, **others)


_reading, _recipe, _model = map(_in_panel, ("Reading the file", "For every set", "The model"))
_stopping = _in_panel("Stopping early")

Folder = Annotated[Path, Argument(help="A run folder.", show_default=False)]
Score = Annotated[str | None, Option(help="The score to judge by. Default: the run's first.")]
Chosen = Annotated[str | None, Option("--set", help="The set. Default: the recommended one.")]
Accuracy = Annotated[
    float | None, Option(metavar="X", help="Find the confidence from which answers are at least this accurate.")
]
Baseline = Annotated[str | None, Option(help="The set to compare against. Default: the first.")]

DATA: Options = {
    "data": Annotated[
        str | None, Argument(metavar="FILE", help="A data file, a dataset's Hub id or folder, `example` or `general`.")
    ],
    "config": Annotated[Path | None, Option(help="A YAML or TOML file with the keys of `evaluate`. Flags win.")],
    "limit": Annotated[int | None, _reading("Only the first N prompts.", min=1)],
    "rows": Annotated[str | None, _reading("Where nested rows are, such as data[].questions.", metavar="PATH")],
    "columns": Annotated[str | None, _reading("The columns of a table without a header.", metavar="A,B")],
    "prompt_field": Annotated[str | None, _reading("The field that holds the prompt, or a path such as pair.en.")],
    "reference_field": Annotated[str | None, _reading("The field that holds the right answer.")],
    "id_field": Annotated[str | None, _reading("The field that names a row.")],
    "answer_as": Annotated[
        AnswerAs | None, _reading("What a multiple-choice answer is, where the file leaves it open.")
    ],
    "split": Annotated[str | None, _reading("A dataset's split, a workbook's sheet, or a list in a JSON object.")],
    "subset": Annotated[str | None, _reading("A dataset's subset, such as `main`.")],
    "skip_bad_rows": Annotated[bool | None, _reading("Go on without rows that cannot be read.", "--skip-bad-rows")],
    "cluster": Annotated[
        str | None,
        _reading("Rows that share this column's value count as one. `none`: only equal inputs do.", metavar="COLUMN"),
    ],
    "template": Annotated[str | None, _recipe(r"Build the prompt from fields: 'Q: {question}\nA:'.")],
    "system": Annotated[
        str | None, _recipe("A system prompt, in the place of the rows' own. For none: --common system=")
    ],
    "shots": Annotated[
        str | None, _recipe("Few-shot examples: N of the data's rows, which are left out, or FILE[:N].")
    ],
    "prefill": Annotated[str | None, _recipe("The start of every reply.")],
    "mode": Annotated[Literal["auto", "chat", "raw"] | None, _recipe("Send prompts as chat or as raw text.")],
    "constrain": Annotated[
        bool | None, _recipe("Allow only the file's classes, option letters, numbers or JSON shape.", "--constrain")
    ],
    "profile": Annotated[str | None, _model("The handler profile whose defaults apply: a name or a file.")],
}
RUN: Options = {
    "out": Annotated[Path | None, Option(help="The run folder. What it already holds is not generated again.")],
    "common": Annotated[list[str] | None, _recipe("k=v,k=v that every set starts from. Repeatable.")],
    "seed": Annotated[int | None, Option(min=0, help="The seeds of all outputs derive from this one. Default: 0.")],
    "train": Annotated[
        str | None, Option(metavar="FILE", help="The training data. Test rows that stand in it are named.")
    ],
    "latency": Annotated[int | None, Option(metavar="N", min=1, help="Time N rows of each set, one at a time.")],
    "dtype": Annotated[str | None, _model("auto, float32, bfloat16 or float16.")],
    "quantization": Annotated[str | None, _model("int8, or 4bit as QLoRA trains.")],
}
SCORING: Options = {
    "scorers": Annotated[
        list[str] | None,
        Option(
            "--scorer",
            help=f"{', '.join(BUILT_IN)}, regex:PATTERN, judge:RUBRIC, pairwise or FILE.py:FUNCTION. "
            "Repeatable; the first decides. Default: the run's own, or else `auto`, which chooses from the file.",
        ),
    ],
    "run_tests": Annotated[
        bool | None, Option("--run-tests", help="Run the model's code against the file's tests, on this machine.")
    ],
    "judge": Annotated[
        str | None, Option(metavar="MODEL_OR_URL", help="Judges the replies. A server's model: URL#NAME.")
    ],
}
STOPPING: Options = {
    "repeats": Annotated[int | None, Option(min=1, help="Samples of each prompt under each set. Default: 1.")],
    "until_sure": Annotated[
        bool | None, _stopping("Drop sets once they are beaten, and stop when sure.", "--until-sure")
    ],
    "margin": Annotated[float | None, _stopping("Sets that differ by less count as equal. Default: 0.02.", min=0)],
    "budget": Annotated[int | None, _stopping("Stop after about so many generated tokens.", min=1)],
}
MODEL: Options = {
    "model": Annotated[str | None, _model("A Hub id or a folder; with --endpoint, the server's name for it.")],
    "revision": Annotated[str | None, _model("The model's branch, tag or commit.")],
    "base": Annotated[str | None, _model("For an adapter: a base model in the place of the one that it names.")],
    "adapters": Annotated[list[str] | None, _model("NAME=ID_OR_DIR, which a set picks as adapter=NAME.", "--adapter")],
    "draft": Annotated[str | None, _model("A small model with the same tokenizer, which speeds up a lone reply.")],
    "endpoint": Annotated[str | None, _model(f"A server's URL (…/v1 for OpenAI's API). Key: {KEY_VARIABLE}.")],
    "concurrency": Annotated[int | None, _model("Requests at one time to an endpoint. Default: 8.", min=1)],
    "ray": Annotated[str | None, _model("A Ray cluster's address, or `local`.")],
    "workers": Annotated[int | None, _model("Engines on the cluster. Default: one a GPU, else by CPUs.", min=1)],
}
