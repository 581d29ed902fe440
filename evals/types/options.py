"""The options of an eval. Each is declared here alone: flags, keywords, controls and the manual derive from this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evals.types.mapping import AnswerAs, FieldMapping

KEY_VARIABLE = "HANDLER_ENDPOINT_KEY"

# A command takes the flags of some groups, and the Eval tab shows the controls of some.
READING, RECIPE, RUN, SCORING = "Reading the file", "For every set", "The run", "Scoring"
COMPARING, SEARCH, MODEL, CONFIG_ONLY = "Comparing sets", "The search", "The model", "Without a flag"


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    label: str = ""  # of its control in the Eval tab. A visitor can set only options that have one, or `on_web`.
    on_web: bool = False
    is_path: bool = False  # in a config file, it is relative to that file
    metavar: str | None = None


_Count = Annotated[int | None, Field(ge=1)]


class Options(BaseModel):
    """An option that is None is not given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    limit: Annotated[_Count, Option(READING, "Only the first N prompts.", "Only the first N prompts")] = None
    prompt_field: Annotated[
        str | None, Option(READING, "The field that holds the prompt, or a path such as pair.en.", "Prompt column")
    ] = None
    reference_field: Annotated[
        list[str] | str | None,
        Option(READING, "The field that holds the right answer, or `none`. Several make a record.", "Reference column"),
    ] = None
    answer_after: Annotated[
        str | None, Option(READING, r"Split each text into prompt and answer at this marker: '\nA:'.", "Answer after")
    ] = None
    id_field: Annotated[str | None, Option(READING, "The field that names a row.", "Id column")] = None
    answer_as: Annotated[
        AnswerAs | None, Option(READING, "What a multiple-choice answer is.", "A multiple-choice answer is")
    ] = None
    rows: Annotated[str | None, Option(READING, "Where nested rows are, such as data[].questions.", "Nested rows")] = (
        None
    )
    columns: Annotated[
        str | list[str] | None, Option(READING, "The columns of a table without a header: A,B.", "Column names")
    ] = None
    mapping: Annotated[
        FieldMapping, Option(READING, "All roles of the fields, as an object.", on_web=True, metavar="JSON")
    ] = FieldMapping()
    split: Annotated[
        str | None, Option(READING, "A split, a sheet, or a list in a JSON object.", "Split, sheet or list")
    ] = None
    encoding: Annotated[str | None, Option(READING, "A text file's, if not UTF-8: cp1252, utf-16.", "Encoding")] = None
    subset: Annotated[str | None, Option(READING, "A dataset's subset, such as `main`.")] = None
    skip_bad_rows: Annotated[
        bool, Option(READING, "Go on without rows that cannot be read.", "Skip rows that cannot be read")
    ] = False

    # Each of these seven stands for the same key under `common`.
    system: Annotated[
        str | None, Option(RECIPE, "A system prompt, in the place of the rows' own.", "System prompt")
    ] = None
    template: Annotated[
        str | None, Option(RECIPE, r"Build the prompt from fields: 'Q: {question}\nA:'.", "Template")
    ] = None
    shots: Annotated[
        Any, Option(RECIPE, "Few-shot examples: N of the data's rows, or FILE[:N].", "Examples", is_path=True)
    ] = None
    pick: Annotated[
        Literal["first", "nearest"] | None, Option(RECIPE, "`nearest` gives each row its N nearest training rows.")
    ] = None
    prefill: Annotated[str | None, Option(RECIPE, "The start of every reply.", "Start of the reply")] = None
    mode: Annotated[
        Literal["auto", "chat", "raw"] | None, Option(RECIPE, "Send prompts as chat or as raw text.", "Send as")
    ] = None
    constrain: Annotated[
        bool | None, Option(RECIPE, "Allow only the file's classes, letters, numbers or JSON.", "Only allowed answers")
    ] = None
    common: Annotated[dict[str, Any], Option(RECIPE, "Values that every set starts from: k=v,k=v.", "All sets")] = {}

    out: Annotated[
        str | None, Option(RUN, "The run folder. What it holds is not generated again."), Field(exclude=True)
    ] = None
    seed: Annotated[int, Option(RUN, "The seeds of all outputs derive from this one.", "Run seed"), Field(ge=0)] = 0
    cluster: Annotated[
        str | None, Option(RUN, "A column. Rows that share its value count as one.", "Cluster by", metavar="COLUMN")
    ] = None
    train: Annotated[
        str | None,
        Option(
            RUN,
            "The training data. It adds `no_llm`, and test rows in it count in no verdict.",
            is_path=True,
            metavar="FILE",
        ),
    ] = None
    embedder: Annotated[
        str | None,
        Option(RUN, "The sentence model of `no_llm` and `pick`, or `ngrams`. `none` adds no `no_llm`.", is_path=True),
    ] = None
    latency: Annotated[_Count, Option(RUN, "Time N rows of each set, one at a time."), Field(le=1000)] = None
    score: Annotated[
        str | None, Option(RUN, "The score that results go by, if not the first scorer's.", on_web=True)
    ] = None
    by: Annotated[
        str | None, Option(RUN, "Add a table for each value of this column.", on_web=True, metavar="COLUMN")
    ] = None

    scorers: Annotated[
        list[str | Callable[..., Any]],
        Option(
            SCORING,
            "The first decides. Without any: the run's own, or else chosen from the file.",
            "Scorers",
            is_path=True,
        ),
        Field(max_length=20),
    ] = []
    run_tests: Annotated[bool, Option(SCORING, "Run the model's code against the file's tests, on this machine.")] = (
        False
    )
    judge: Annotated[
        str | None,
        Option(SCORING, "A model, or a server's URL#NAME, that judges the replies.", on_web=True, is_path=True),
    ] = None

    grid: Annotated[dict[str, list[Any]], Option(COMPARING, "k=v1,v2. Each combination is a further set.", "Grid")] = {}
    repeats: Annotated[int, Option(COMPARING, "Samples of each prompt under each set.", "Repeats"), Field(ge=1)] = 1
    until_sure: Annotated[
        bool,
        Option(COMPARING, "Drop sets once they are beaten, and stop when sure.", "Stop as soon as the answer is clear"),
    ] = False
    margin: Annotated[
        float | None,
        Option(
            COMPARING, "Ask whether a set is at most this much worse than the first.", "Good enough within", metavar="D"
        ),
        Field(ge=0, allow_inf_nan=False),
    ] = None
    budget: Annotated[
        _Count,
        Option(
            COMPARING,
            "Generated tokens, for `until_sure` or a search. A search has 100,000, or half that in the app.",
            "Budget",
        ),
    ] = None

    space: Annotated[
        dict[str, list[Any]], Option(SEARCH, "k=low:high or k=a,b: search these values.", "Search these values instead")
    ] = {}
    prompt_budget: Annotated[
        int, Option(SEARCH, "Prompt tokens that a search may compute.", "Prompt budget"), Field(ge=1)
    ] = 200_000
    search: Annotated[
        Literal["recipe", "parameters"] | None,
        Option(SEARCH, "Given references and no space, it is the recipe.", on_web=True),
    ] = None
    proposer: Annotated[
        str | None, Option(SEARCH, "A model, or a URL#NAME, that reads failures and writes instructions.", is_path=True)
    ] = None

    model: Annotated[
        str | None,
        Option(MODEL, "A Hub id, a folder or a GGUF file; with an endpoint, the server's name for it.", is_path=True),
    ] = None
    revision: Annotated[str | None, Option(MODEL, "The model's branch, tag or commit.")] = None
    base: Annotated[
        str | None, Option(MODEL, "The model that a training started from, if not the one it names.", is_path=True)
    ] = None
    adapters: Annotated[
        dict[str, str] | list[str], Option(MODEL, "NAME=ID_OR_DIR, which a set picks as adapter=NAME.")
    ] = {}
    dtype: Annotated[str | None, Option(MODEL, "auto, float32, bfloat16 or float16.")] = None
    quantization: Annotated[str | None, Option(MODEL, "int8, or 4bit as QLoRA trains.")] = None
    draft: Annotated[
        str | None, Option(MODEL, "A small model with the same tokenizer, to speed up a lone reply.", is_path=True)
    ] = None
    profile: Annotated[
        str | None, Option(MODEL, "The handler profile whose defaults apply: a name or a file.", is_path=True)
    ] = None
    endpoint: Annotated[
        str | None, Option(MODEL, f"A server's URL. Its key goes in {KEY_VARIABLE}.", metavar="URL")
    ] = None
    llama_cpp: Annotated[
        str | None, Option(MODEL, "The folder of llama.cpp, if it is not on PATH.", is_path=True, metavar="DIR")
    ] = None
    concurrency: Annotated[int, Option(MODEL, "Requests at one time to an endpoint."), Field(ge=1)] = 8
    ray: Annotated[str | None, Option(MODEL, "A Ray cluster's address, or `local`.")] = None
    workers: Annotated[_Count, Option(MODEL, "Engines on the cluster. Without it: one a GPU, or else by CPUs.")] = None

    tune: Annotated[
        bool, Option(CONFIG_ONLY, "Search, as `tune` does. It may be an object of the search's options.", on_web=True)
    ] = False
    checkpoints: Annotated[
        bool, Option(CONFIG_ONLY, "The sets are one training's: show their steps and losses.", on_web=True)
    ] = False
    forgetting: Annotated[
        bool,
        Option(
            CONFIG_ONLY, "Measure the general set, and the drift from `base`.", "Also measure what each has forgotten"
        ),
    ] = False


OPTIONS = {
    name: next(part for part in field.metadata if isinstance(part, Option))
    for name, field in Options.model_fields.items()
}
