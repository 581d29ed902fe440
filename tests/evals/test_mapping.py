"""A file is read by one mapping, and what is unclear is asked."""

import json

import pandas as pd
import pytest

import evals
from evals.datasets.choices import INSTRUCTION
from evals.execution import execute
from evals.runs.plan import make_plan
from evals.runs.stored import StoredRun
from evals.runs.tasks import parameters_of
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.settings import Settings
from tests.evals.fakes import Scripted, context_of, report_of, write_rows
from tests.evals.test_cli import cli
from tests.helpers import PROMPTSETS, needs_promptsets, user

LONG = "The shop on the corner closes at {} in the evening, and opens again on the next morning."
TICKETS = [{"text": f"ticket {n}", "label": name} for n, name in enumerate(["billing", "shipping", "tech"] * 4)]


def plan(data, **options):
    return make_plan(Spec.of({"data": data} | options), Settings())


def read(data, **options):
    made = plan(data, **options)
    return [(case.under(made.sets[0].recipe).question, case.references) for case in made.cases]


def run(path, write, data, **options):
    execute(plan(data, **options), context_of(path, backend := Scripted(write)))
    return report_of(StoredRun(RunFolder(path))) | {"asked": backend.asked}


def kinds(found):
    return [finding["kind"] for finding in found["findings"]]


def doubts(made):
    return [note for note in made.notes if note.is_finding and note.kind != "logged_replies"]


def annotated(**value):
    return {"id": 7, "data": {"text": "Ann is in Rom"}, "annotations": [{"result": [{"value": value}]}]}


QAS = [{"id": "a", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}]
LAYOUTS = {
    "SQuAD": (
        {"data": [{"title": "T", "paragraphs": [{"context": "Ann won.", "qas": QAS}]}]},
        "Ann won.\n\nWho?",
        "Ann",
    ),
    "COPA": (
        {"premise": "The ice melted.", "question": "cause", "choice1": "Frost", "choice2": "Sun", "label": 1},
        f"The ice melted.\n\nWhat was the cause?\n\nA. Frost\nB. Sun\n\n{INSTRUCTION}",
        "B",
    ),
    "WinoGrande": (
        {"sentence": "_ won.", "option1": "Ann", "option2": "Bob", "answer": "1"},
        f"_ won.\n\nA. Ann\nB. Bob\n\n{INSTRUCTION}",
        "A",
    ),
    "PIQA": (
        {"goal": "Dry", "sol1": "rain", "sol2": "sun", "label": 1},
        f"Dry\n\nA. rain\nB. sun\n\n{INSTRUCTION}",
        "B",
    ),
    "Spider": (
        {"question": "How many?", "query": "SELECT count(*) FROM cats"},
        "How many?",
        "SELECT count(*) FROM cats",
    ),
    "translation": ({"translation": {"de": "Hund", "en": "dog"}}, "Hund", "dog"),
    "tagging": ({"tokens": ["Ann", "won"], "ner_tags": ["B-PER", "O"]}, "Ann won", '["B-PER", "O"]'),
    "RAGAS": (
        {"user_input": "Who?", "retrieved_contexts": ["Ann won.", "Bob lost."], "response": "Bob", "reference": "Ann"},
        "Ann won.\n\nBob lost.\n\nWho?",
        "Ann",
    ),
    "early RAGAS": (
        {"question": "Who?", "contexts": ["Ann won."], "answer": "Bob", "ground_truth": "Ann"},
        "Ann won.\n\nWho?",
        "Ann",
    ),
    "DeepEval": (
        {"input": "Who?", "actual_output": "Bob", "expected_output": "Ann", "retrieval_context": ["Ann won."]},
        "Ann won.\n\nWho?",
        "Ann",
    ),
    "Label Studio": (annotated(choices=["travel", "people"]), "Ann is in Rom", "travel, people"),
    "Label Studio's spans": (
        annotated(start=0, end=3, text="Ann", labels=["PER"]),
        "Ann is in Rom",
        '[{"text": "Ann", "label": "PER"}]',
    ),
    "BFCL": ({"question": [user("Weather?")], "function": [{"name": "f"}]}, "Weather?", None),
    "several classes": ({"text": "x", "intents": ["billing", "technical"]}, "x", "billing, technical"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_known_layouts_need_no_option_and_their_mapping_can_be_given_back(tmp_path, name):
    row, prompt, reference = LAYOUTS[name]
    file = write_rows(tmp_path / "a.jsonl", [row, row])
    assert read(file) == [(prompt, [reference] if reference else [])] * 2
    assert plan(file, mapping=plan(file).mapping.stated).cases == plan(file).cases
    assert not doubts(plan(file))


@pytest.mark.slow
@needs_promptsets
@pytest.mark.parametrize("file", sorted(PROMPTSETS.glob("*.[cj]s*")), ids=lambda file: file.name)
def test_a_public_files_mapping_can_be_given_back(file):
    found = plan(file)
    assert plan(file, mapping=found.mapping.stated).cases == found.cases
    is_suspect = file.stem == "ifeval"
    assert bool(doubts(found)) == is_suspect


def test_paths_and_nested_rows(tmp_path):
    rows = [{"Thema": "Tiere", "Sätze": [{"Übersetzung": {"de": "Hund", "en": [{"t": "dog"}, {"t": "hound"}]}}]}]
    options = {"rows": "sätze", "prompt_field": "übersetzung.de", "reference_field": "Übersetzung.en[].t"}
    assert read(rows, **options) == [("Hund", ["dog", "hound"])]
    assert plan(rows, **options).cases[0].columns["Thema"] == "Tiere"
    assert read([LAYOUTS["translation"][0]], prompt_field="translation.en") == [("dog", ["Hund"])]
    with pytest.raises(RequestError, match="rows='sätze'"):
        read(rows)
    with pytest.raises(RequestError, match=r"No row has 'Übersetzung\.fr'"):
        read(rows, **options | {"reference_field": "Übersetzung.fr"})
    with pytest.raises(RequestError, match="a path is written as"):
        read(rows, **options | {"reference_field": "Übersetzung.[@,@][].[@,@]"})


@pytest.mark.parametrize(
    ("content", "options", "prompt", "note"),
    [
        (b"Wer; wie?\tAnn\n", {"columns": "question,answer"}, "Wer; wie?", "The first row is data"),
        (b"user_input,reference\nWho?,Ann\n", {}, "Who?", "user_input → prompt"),
        ("question,answer\nКто?,Ann\n".encode("cp1251"), {"encoding": "cp1251"}, "Кто?", "question → prompt"),
        (
            pd.DataFrame([{"context": ["Ann won.\nBob lost."], "question": "Who?", "answer": ["Ann"]}])
            .to_csv()
            .encode(),
            {},
            "Ann won.\nBob lost.\n\nWho?",
            "context, question → prompt",
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, content, options, prompt, note):
    (file := tmp_path / "a.csv").write_bytes(content)
    assert read(file, **options) == [(prompt, ["Ann"])]
    assert note in " ".join(map(str, plan(file, **options).notes))


@pytest.mark.parametrize(
    ("rows", "question", "answer", "first"),
    [
        (
            [{"text": "a", "output": "tech", "label": "tech"}, {"text": "b", "output": "billing", "label": "shipping"}],
            "right answer: output or label.*row 2: output = 'billing', label = 'shipping'.*reference_field='label'",
            {"reference_field": "label", "limit": 1},
            ("a", ["tech"]),
        ),
        (
            [{"question": "Wer?", "answer": "Es war wohl Bob, der es tat, so weit ich es weiß.", "gold": "Ann"}],
            "answer or gold",
            {"reference_field": "gold"},
            ("Wer?", ["Ann"]),
        ),
        (
            [{"passage": "Ann won.", "question": "Who?", "answers_spans": {"spans": ["Ann"]}}],
            "Is answers_spans.spans the right answer",
            {"reference_field": "answers_spans.spans"},
            ("Ann won.\n\nWho?", ["Ann"]),
        ),
        (
            [{"problem": "1 + 1?", "options": "a ) 2 , b ) 3", "correct": "a"}],
            "Are they in options",
            {"template": "{problem} {options}"},
            ("1 + 1? a ) 2 , b ) 3", ["a"]),
        ),
        (
            [{"problem": f"p{n}", "query": f"q{n}"} for n in range(3)],
            "prompt: query or problem",
            {"reference_field": "query"},
            ("p0", ["q0"]),
        ),
        (
            [
                {"nr_id": n, "question": "Which city?", "Land": land, "answer": city}
                for n, (land, city) in enumerate([("CH", "Bern"), ("NO", "Oslo")])
            ],
            "Land tells them apart.*'CH'.*'NO'.*template=",
            {"template": "{land}: {question}"},
            ("CH: Which city?", ["Bern"]),
        ),
    ],
)
def test_what_is_unclear_is_asked_and_one_option_settles_it(rows, question, answer, first):
    with pytest.raises(RequestError, match=f"(?s){question}"):
        read(rows)
    assert read(rows, **answer)[0] == first


@pytest.mark.parametrize(
    "row",
    [
        {"question": "?", "expected": "Ann", "output": "Bob"},
        {"problem": "?", "solution": f"{LONG} Ann", "answer": "Ann"},
        {"instruction": "?", "intent": "ask", "response": LONG},
        {"text": "?", "label": 1, "label_text": "Ann"},
    ],
)
def test_fields_that_do_not_compete_raise_nothing(row):
    assert not doubts(plan([row | {"idx": n} for n in range(3)]))


def test_what_is_only_suspect_is_a_finding(tmp_path):
    rows = [{"question": f"When, {n}?", "Hintergrund": LONG.format(n), "answer": n} for n in range(4)]
    assert "Hintergrund holds a text" in run(tmp_path / "a", lambda task: "1", rows)["findings"][0]["message"]
    assert not kinds(run(tmp_path / "b", lambda task: "1", rows, mapping={"unused": "hintergrund"}))
    found = run(tmp_path / "c", lambda task: "a, b", [{"prompt": "No commas", "instruction_id_list": ["no_comma"]}])
    assert kinds(found) == ["unapplied_checks"] and "not applied" in found["findings"][0]["message"]


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (lambda n: {"word": f"w{n}", "sentence": f"A w{n} here.", "label": n % 2}, "word"),
        (lambda n: {"story": f"Once, {n}.", "questions": [f"Who, {n}?"], "answer": f"Ann {n}"}, "questions"),
        (lambda n: {"tweet": f"t{n}", "target": "ab"[n // 3], "stance": ["for", "against"][n % 2]}, "stance"),
    ],
)
def test_a_short_field_can_be_suspect_too(row, field):
    (note,) = (note for note in plan([*map(row, range(6))]).notes if note.is_finding)
    assert field in note.text


def test_a_limit_keeps_the_files_classes_also_in_a_rescoring(tmp_path):
    found = run(tmp_path, lambda task: "billing or tech", TICKETS, limit=1)
    assert (found["score"], found["mapping"]["classes"]) == ("label", ["billing", "shipping", "tech"])
    assert cli("rescore", tmp_path, "--scorer", "auto").exit_code == 0
    assert evals.load_run(tmp_path).outputs["label"].tolist() == [0]
    short_answers = [{"question": f"q{n}", "answer": city} for n, city in enumerate(["Bern", "Oslo", "Rom", "Wien"])]
    assert plan(short_answers).scoring.deciding == "contains"


@pytest.mark.parametrize("labels", [["billing", "tech"], "billing; tech", "['billing', 'tech']"])
def test_all_of_several_classes_are_wanted(tmp_path, labels):
    rows = [{"text": text, "labels": labels} for text in ("Tech and billing.", "billing", "tech, billing, sales")]
    found = run(
        tmp_path, lambda task: task.prompt.messages[0]["content"], [*rows, {"text": "sales", "labels": "sales"}]
    )
    assert evals.load_run(tmp_path).outputs["labels"].tolist() == pytest.approx([1, 2 / 3, 4 / 5, 1])
    (table,) = found["breakdowns"].values()
    assert table["tech"] == pytest.approx({"precision": 1, "recall": 2 / 3, "F1": 0.8})


def test_replies_that_exist_are_scored_without_a_model_and_cannot_be_exported(tmp_path):
    log = [row | {"output": "billing", "old": {"text": row["label"]}} for row in TICKETS]
    sets = {"now": {"replies": "output"}, "then": {"replies": "old.text"}}
    scored = evals.evaluate(log, sets, model="no/such-model", out=tmp_path / "run", progress=False)
    assert scored.summary["mean"].tolist() == pytest.approx([1 / 3, 1])
    with pytest.raises(RequestError, match="cannot be exported"):
        cli("export", tmp_path / "run", "--out", tmp_path / "out")
    beside = run(tmp_path / "b", lambda task: "tech", log, sets={"now": sets["now"], "new": {}})
    assert len(beside["asked"]) == len(log) and list(beside["summary"]) == ["now", "new"]


def test_a_prompt_that_never_asks_for_a_class_is_said_with_its_fix(tmp_path):
    def write(task):
        text = task.prompt.messages[0]["content"]
        return TICKETS[int(task.case_id) - 1]["label"] if "billing, shipping, tech" in text else f"Sorry about {text}"

    found = run(tmp_path, write, TICKETS)
    assert kinds(found) == ["no_instruction"] and "never asks for a class" in found["recommendation"]
    template = "{text}\n\nClassify the text above. Answer only with one of these classes: {classes}."
    assert repr(template) in found["findings"][0]["message"]
    assert run(tmp_path, write, TICKETS, template=template)["summary"]["default"]["mean"] == 1


@pytest.mark.parametrize(
    ("rows", "options", "constraint"),
    [
        (TICKETS, {}, {"choices": ["billing", "shipping", "tech"]}),
        (TICKETS, {"template": "{text}\nClass:", "mode": "raw"}, {"choices": [" billing", " shipping", " tech"]}),
        (
            [{"question": "?", "choices": list(texts), "answer": "A"} for texts in ("xy", "xyz")],
            {},
            {"choices": ["A", "B"]},
        ),
        ([{"question": "?", "answer": "#### 4"}], {}, {"regex": r"-?[0-9]{1,15}([./][0-9]{1,10})?"}),
        (
            [{"question": "?", "answer": {"n": 1}}],
            {},
            {
                "json_schema": {
                    "type": "object",
                    "properties": {"n": {"type": "integer"}},
                    "required": ["n"],
                    "additionalProperties": False,
                }
            },
        ),
    ],
)
def test_constrain_holds_a_reply_to_what_the_file_allows(rows, options, constraint):
    made = plan(rows, constrain=True, limit=1, **options)
    assert parameters_of(made.cases[0], made.sets[0]) == constraint


def test_an_export_has_the_classes_and_the_constraint(tmp_path):
    run(tmp_path / "run", lambda task: "tech", TICKETS, constrain=True, template="{text}: {classes}?")
    assert cli("export", tmp_path / "run", "--set", "default", "--out", tmp_path / "out").exit_code == 0
    profile = json.loads((tmp_path / "out/profile.json").read_text())
    assert profile["recipe"]["template"] == "{text}: billing, shipping, tech?"
    assert profile["parameters"]["choices"] == ["billing", "shipping", "tech"]


PROMPTFOO = """
prompts: ["Translate to {{language}}: {{ input }}", file://chat.json]
providers: [openai:gpt-5]
defaultTest: {vars: {language: French}, assert: [{type: not-contains, value: sorry}]}
tests:
  - vars: {input: [cat, dog]}
    assert: [{type: llm-rubric, value: "is in {{language}}"}]
"""


def test_a_promptfoo_config_is_a_whole_eval(tmp_path):
    (config := tmp_path / "promptfooconfig.yaml").write_text(PROMPTFOO)
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "system", "content": "Be brief."}, *user("{{input}}")]))

    def write(task):
        text = task.prompt.messages[-1]["content"]
        if text.startswith("Compare two replies"):
            return "A"
        if "Criterion: is in French" in text:
            return "Yes" if "le cat" in text else "No"
        return f"le {text[-3:]}" if "French" in text else "sorry"

    unjudged = run(tmp_path / "a", write, config)
    sent = [[message["content"] for message in task.prompt.messages] for task in unjudged["asked"]]
    assert sent[:2] == [["Translate to French: cat"], ["Be brief.", "cat"]] and "unapplied_checks" in kinds(unjudged)
    judged = run(tmp_path / "b", write, config, judge="scripted")
    assert [row["mean"] for row in judged["summary"].values()] == [0.5, 0] and "unused_column" not in kinds(judged)
    with pytest.raises(RequestError, match="cannot name another file"):
        make_plan(Spec.from_web(str(config), {}), Settings(), from_web=True)
    config.write_text(PROMPTFOO.replace("{{ input }}", "{{ input | upper }}"))
    with pytest.raises(RequestError, match="other braces"):
        plan(config)


def test_a_reply_that_is_labelled_false_leaves_the_rows_own_reference():
    rows = [{"prompt": f"q{n}", "response": "no", "reference": "yes", "label": bool(n)} for n in range(2)]
    assert [references for _, references in read(rows)] == [["yes"], ["yes"]]


def test_replies_that_are_conversations_are_scored_by_their_last_message(tmp_path):
    def exchange(answer):
        return [{"role": "user", "content": "Ja oder nein?"}, {"role": "assistant", "content": answer}]

    rows = [{"chosen": exchange("ja"), "rejected": exchange("nein")}]
    run(tmp_path, None, rows, sets={"worse": {"replies": "rejected"}})
    assert [output.text for output in RunFolder(tmp_path).outputs()] == ["nein"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "question,answer,split\na,b,train\n"),
        ("a.jsonl", '{"question": "a", "answer": "b"}'),
        ("a.json", '{"train": [{"question": "a", "answer": "b"}]}'),
    ],
)
def test_a_split_that_the_file_lacks_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match="'test' cannot be found"):
        plan(tmp_path / name, split="test")


def test_letters_whose_options_are_in_the_question_can_be_constrained():
    rows = [{"question": f"Frage {n}\nA. ja\nB. nein\nC. vielleicht", "answer": "AB"[n % 2]} for n in range(4)]
    assert plan(rows, common={"constrain": True}).sets[0].constraint == {"choices": ["A", "B", "C"]}
