"""What `apply` sends, what it makes of the replies, and what it reuses."""

import json
import signal
import sqlite3
import subprocess
import sys
import threading
import tracemalloc
from contextlib import closing

import pandas as pd
import pytest

from evals import evaluate
from evals.apply import application
from evals.types.outputs import Generated
from handler_core.errors import HandlerError
from handler_core.replies.field_confidence import least_sure_field
from tests.evals.applying import Model, applied, class_of, evaluated, text_of, tickets
from tests.evals.fakes import write_rows, written
from tests.evals.mock_server import completion, mock_server, question_of
from tests.evals.test_floor import tickets as worded_tickets
from tests.helpers import ROOT, wait_until
from tests.models import save_tiny


def answers(tmp_path, run, model, rows, **options):
    applied(run, model, write_rows(tmp_path / "new.jsonl", rows), out := tmp_path / "out.jsonl", **options)
    return [json.loads(line) for line in out.read_text().splitlines()]


def test_seen_rows_keep_their_sampled_answers_and_equal_rows_are_generated_once(tmp_path, monkeypatch):
    monkeypatch.setattr(application, "BATCH_ROWS", 3)
    model = Model(lambda task: f"seed {task.parameters['seed']}")
    run = evaluated(tmp_path / "run", model, [{"text": text} for text in "abc"], "a:temperature=1", seed=7)
    before = {file: file.read_bytes() for file in run.folder.path.iterdir()}
    found = answers(tmp_path, run, model, [{"id": at, "text": text} for at, text in enumerate("xcxyaxb")])
    by_text = {row["text"]: row["answer"] for row in found}
    assert [by_text[text] for text in "abc"] == [output.text for output in run.outputs]
    assert [row["answer"] for row in found] == [by_text[text] for text in "xcxyaxb"]
    assert (len({*by_text.values()}), [*map(text_of, model.asked)]) == (5, ["x", "y"])
    assert before == {file: file.read_bytes() for file in before}


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


SHAPES = {
    "raw text": (lambda text: {"prompt": text, "completion": " yes"}, lambda text: {"prompt": text}, {}, {}),
    "a shared system prompt and instruction": (
        lambda text: {"system": "Sort.", "instruction": "Say yes.", "input": text, "output": "yes"},
        lambda text: {"Input": text},
        {},
        {},
    ),
    "columns that look like parameters": (
        lambda text: {"text": text, "label": "yes"},
        lambda text: {"text": text, "temperature": 21.5, "system": "CRM", "completion": "80%", "context": "web"},
        {},
        {},
    ),
    "a conversation, for a plain column": (
        lambda text: chat(("system", "Sort."), ("user", f"[{text}]"), ("assistant", "yes")),
        lambda text: {"body": f"[{text}]"},
        {},
        {"prompt_field": "body"},
    ),
    "a conversation": (
        lambda text: chat(("user", text), ("assistant", "yes")),
        lambda text: chat(("user", text)),
        {},
        {},
    ),
    "a template with examples": (
        lambda text: {"title": text, "label": "yes"},
        lambda text: {"subject": text, "title": "Dr"},
        {"template": "Title: {title}", "shots": [{"title": "zero", "label": "no"}], "prefill": "Label:"},
        {"prompt_field": "subject"},
    ),
    "a marker": (
        lambda text: {"text": f"Q: {text}\nA: yes"},
        lambda text: {"text": f"Q: {text}"},
        {"answer_after": "\\nA:"},
        {},
    ),
    "options": (
        lambda text: {"question": text, "choices": ["no", "yes"], "answer": "B"},
        lambda text: {"question": text, "choices": ["no", "yes"]},
        {},
        {},
    ),
    "a path": (
        lambda text: {"translation": {"de": text, "en": "yes"}},
        lambda text: {"translation": {"de": text}},
        {},
        {},
    ),
    "nested rows": (
        lambda text: {"context": "Once.", "items": [{"question": text, "answer": "yes"}]},
        lambda text: {"context": "Once.", "items": [{"question": text}]},
        {"rows": "items"},
        {},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_row_is_sent_as_an_eval_would_send_it(tmp_path, shape):
    tested, new, options, reading = SHAPES[shape]
    sent, model = [], Model(lambda task: sent.append((task.prompt, task.parameters | {"seed": 0})) or "yes")
    run = evaluated(tmp_path / "run", model, [*map(tested, ("one", "two"))], **options)
    evaluated(tmp_path / "reference", model, [*map(tested, ("three", "four"))], **options)
    answers(tmp_path, run, model, [*map(new, ("one", "three", "four"))], **reading)
    assert sent[4:] == sent[2:4]


@pytest.mark.parametrize(
    ("references", "scorer", "reply", "answer"),
    [
        (["card_lost", "refund"], "label", "<think>refund?</think>It is **Card lost**, I think.", "card_lost"),
        (["card_lost", "refund"], "label", "card_lost or refund", None),
        (["a", "b"], "contains", "  As it was. ", "As it was."),
        (["A", "B"], "choice", "The answer is (B), since A is wrong.", "B"),
        (["12", "7"], "number", "3 boxes of 400 make 1,200 pens.\n#### 1,200", 1200),
        (["1,5", "7"], "number", "Das sind 1.234,5 Euro.", 1234.5),
        (["12", "7"], "number", "I cannot say.", None),
        (["1.5", "4"], "closeness", "I rate it 3.5/5.", 3.5),
        (["SELECT a FROM t"] * 2, "sql", "Try:\n```sql\nSELECT `b` FROM t\n```\nDone.", "SELECT `b` FROM t"),
    ],
)
def test_the_answer_is_what_the_scorer_reads(tmp_path, references, scorer, reply, answer):
    model, rows = Model(lambda task: reply), [{"text": f"q{at}", "answer": text} for at, text in enumerate(references)]
    (row,) = answers(tmp_path, evaluated(tmp_path / "run", model, rows, scorers=[scorer]), model, [{"text": "new"}])
    assert (row["answer"], row["error"]) == (answer, None if answer else f"the reply has no clear answer: {reply}")


def test_a_run_without_references_whose_replies_are_json_gives_their_fields(tmp_path):
    model = Model(lambda task: json.dumps({"word": text_of(task)}))
    run = evaluated(tmp_path / "run", model, [{"text": "a"}, {"text": "b"}])
    assert answers(tmp_path, run, model, [{"text": "new"}])[0]["word"] == "new"


def test_a_failed_row_has_its_error_and_is_asked_again(tmp_path):
    replies = {"down": Generated(error="it broke"), "long": written("The first half", finish_reason="length")}
    model = Model(lambda task: replies.get(text_of(task), "whole"))
    run = evaluated(tmp_path / "run", model, [{"text": "a"}, {"text": "b"}], "a:max_new_tokens=3")
    rows = [{"text": text} for text in ("down", " ", "long", "fine")]
    assert [(row["answer"], row["error"]) for row in answers(tmp_path, run, model, rows)] == [
        (None, "it broke"),
        (None, "text: is empty"),
        ("The first half", "the reply was cut off at the token limit"),
        ("whole", None),
    ]
    with pytest.raises(HandlerError, match=r"Every row failed. The first: it broke"):
        answers(tmp_path, run, model, rows[:2])
    del replies["down"], model.asked[:]
    assert answers(tmp_path, run, model, rows)[0]["answer"] == "whole"
    assert [*map(text_of, model.asked)] == ["down"]


def test_a_reply_that_the_default_limit_cuts_off_gets_more_room_once(tmp_path):
    def write(task):
        has_room = task.parameters.get("max_new_tokens", 0) > 256 or text_of(task) != "long"
        return "whole" if has_room else written("half", finish_reason="length", new_tokens=256)

    run = evaluated(tmp_path / "run", model := Model(write), [{"text": "a"}, {"text": "b"}])
    assert [answers(tmp_path, run, model, [{"text": "long"}])[0]["answer"] for _ in range(2)] == ["whole", "whole"]
    assert len(model.asked) == 2


def test_other_weights_than_the_evaluated_ones_are_refused(tmp_path):
    run = evaluated(tmp_path / "run", Model(revision="one"), tickets(range(9)))
    with pytest.raises(HandlerError, match="differs in its weights"):
        answers(tmp_path, run, Model(revision="two"), tickets([20]))


@pytest.mark.parametrize(
    ("tokens", "field"),
    [
        ([('{"a": ', -9), ('"x"', -0.1), (', "b": {"c": ', -9), ("[1", -0.2), (", 2]", -0.2), ("}}", -9)], "b.c"),
        ([('Here:\n```json\n{"a, b": "', -9), ('}\\"', -1), ('", "n": ', 0), ("1", -0.5), ("}\n```", 0)], "a, b"),
        ([('{"a": ', 0), ("true", -1), (', "n": 1', 0), ("}", -2)], "n"),
        ([('"a": ', 0), ("null", -1), (', "b": "x"}', 0)], "a"),
        ([('{"a": "cut', -1)], ""),
        ([("No JSON {at all}", -1)], ""),
    ],
)
def test_the_least_sure_field_is_the_one_whose_value_is_least_likely(tokens, field):
    assert least_sure_field(tokens) == field


def test_a_json_answer_gives_a_column_for_each_field_of_a_data_frame():
    def answer(body):
        pieces = ['Sure: {"name": ', '"Zoë"', ', "order": {"id": ', '"007"', ', "items": ', "[1, 2]", "}}"]
        doubted = 1 if "who" in question_of(body) else 3
        tokens = [{"token": piece, "logprob": -2.0 * (at == doubted)} for at, piece in enumerate(pieces)]
        reply = completion("".join(pieces))
        reply["choices"][0]["logprobs"] = {"content": tokens}
        return reply

    record = json.dumps({"name": "Al", "order": {"id": "1", "items": [1]}})
    frame = pd.DataFrame({"text": ["who?", None, "which?"], "name": pd.Categorical([*"aba"]), 3: [1.5, None, 2]})
    frame.index, untouched = ["x", "x", "y"], frame.copy()
    with mock_server(answer) as server:
        tested = [{"text": text, "answer": record} for text in ("who?", "other")]
        run = evaluate(tested, {"a": {"temperature": 0}}, endpoint=server.url, progress=False)
        found = run.apply(frame, set="a", progress=False)
    pd.testing.assert_frame_equal(found[[*frame]], untouched.set_axis(frame.index))
    assert [*found][3:] == ["answer", "name_2", "order.id", "order.items", "confidence", "least_sure_field", "error"]
    assert found.iloc[2, 4:].tolist()[:5] == ["Zoë", "007", [1, 2], pytest.approx(0.1353, abs=1e-4), "order.id"]
    assert (found["least_sure_field"].iloc[0], found["error"].iloc[1]) == ("name", "text: is empty")


def test_the_floor_and_nearest_examples_answer_new_rows_as_in_an_eval(tmp_path):
    train, model = write_rows(tmp_path / "train.jsonl", worded_tickets(30, 1)), Model(lambda task: "billing")
    tested, new = worded_tickets(9, 2), worded_tickets(9, 3)
    run = evaluated(tmp_path / "run", model, tested, "near:pick=nearest,shots=2", train=train)
    reference = evaluated(tmp_path / "reference", model, new, "near:pick=nearest,shots=2", train=train)
    train.unlink()
    found = answers(tmp_path, run, model, [{"text": row["text"]} for row in new], name="no_llm")
    assert [(row["answer"], row["confidence"]) for row in found] == [
        (output.text, pytest.approx(output.confidence)) for output in reference.by_set["no_llm"]
    ]
    answers(tmp_path, run, model, [{"text": row["text"]} for row in tested + new], name="near")
    assert [task.prompt.messages for task in model.asked] == [
        reference.as_sent(id, "near").messages for id in reference.cases
    ]


def test_a_real_engine_gives_the_answers_of_an_eval_from_another_folder(tmp_path, monkeypatch):
    rows = [{"text": f"row {number}"} for number in range(6)]
    (profile := tmp_path / "profile.json").write_text('{"parameters": {"max_new_tokens": 5, "temperature": 0}}')
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model")
    options = {"model": "model", "profile": "profile.json", "dtype": "float32", "progress": False}
    run, whole = evaluate(rows[:2], out=tmp_path / "run", **options), evaluate(rows, **options).outputs
    profile.unlink()
    monkeypatch.chdir(tmp_path / "run")
    found = run.apply(pd.DataFrame(rows), set="default", progress=False)
    assert [*found["answer"]] == [*whole["text"].str.strip()]
    assert [*found["confidence"]] == pytest.approx([*whole["confidence"]], rel=1e-3)


def test_a_server_that_has_changed_is_named_and_none_of_its_replies_is_reused():
    with mock_server(lambda body: class_of(question_of(body))) as server:
        run = evaluate(tickets(range(9)), {"a": {"temperature": 0}}, endpoint=server.url, progress=False)
        server.answer = lambda body: "It is a defect."
        with pytest.warns(UserWarning, match="answers otherwise than in the run"):
            found = run.apply(pd.DataFrame(tickets(range(9))), progress=False)
    assert {*found["answer"]} == {"defect"} != {*found["label"]}


@pytest.mark.slow
def test_the_command_goes_on_after_a_kill(tmp_path):
    has_died, held = threading.Event(), []

    def answer(body):
        if question_of(body) in ("ticket 130", "ticket 131") and not has_died.is_set():
            held.append(body)
            has_died.wait(120)
        return class_of(question_of(body))

    pd.DataFrame(rows := tickets(range(100, 160))).to_csv(tmp_path / "new.csv", index=False)
    out = tmp_path / "out.csv"
    command = [sys.executable, "-m", "evals", "apply", tmp_path / "run", tmp_path / "new.csv", "--out", out]
    with mock_server(answer) as server:
        evaluate(tickets(range(9)), {"a": {"temperature": 0}}, endpoint=server.url, out=tmp_path / "run")
        with subprocess.Popen([*command, "--concurrency", "2"], cwd=ROOT) as first:
            try:
                wait_until(lambda: len(held) == 2 and len(stored(tmp_path / "run")) == 30, 120)
            finally:
                first.send_signal(signal.SIGKILL)
        has_died.set()
        assert not out.exists()
        server.bodies.clear()
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert {*map(question_of, server.bodies)} & {row["text"] for row in rows} == {row["text"] for row in rows[30:]}
    assert "60 of 60 rows for a · 30 reused" in done.stderr
    assert [*pd.read_csv(out)["answer"]] == [row["label"] for row in rows]


def stored(folder):
    with closing(sqlite3.connect(folder / "applied.sqlite")) as database:
        return database.execute("SELECT key FROM outputs").fetchall()


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    class Forgetful(Model):
        def generate(self, tasks, stop):
            return ((task, written("yes", finish_reason="stop")) for task in tasks)

    def peak(count):
        rows = "".join(f"{count} {number},{'x' * 100_000}\n" for number in range(count))
        (tmp_path / "new.csv").write_text(f"text,notes\n{rows}")
        del rows
        tracemalloc.start()
        try:
            applied(run, model, tmp_path / "new.csv", tmp_path / "out.csv")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(application, "BATCH_ROWS", 20)
    run = evaluated(tmp_path / "run", model := Forgetful(), [{"text": "a"}, {"text": "b"}])
    assert peak(50) + 2_000_000 > peak(150)  # the second file is larger by 10 MB
