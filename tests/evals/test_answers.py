"""A reply is scored by the answer that it means."""

import json
import threading
from pathlib import Path

import pytest

from evals.runs.plan import make_plan
from evals.runs.stored import StoredRun
from evals.scorers import symbolic
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.settings import Settings
from tests.evals.fakes import Scripted, output_of, page_of, report_of, run_into, scored_by
from tests.helpers import PROMPTSETS, needs_promptsets


def plan_for(rows, scorer=None):
    return make_plan(Spec.of({"data": rows, "scorers": scorer}), Settings())


def scored(rows, text, scorer=None, **fields):
    plan = plan_for(rows, scorer)
    return scored_by(plan.scoring, output_of(text, **fields), plan.cases[0], plan.sets[0])


def value(rows, text, scorer=None, **fields):
    output = scored(rows, text, scorer, **fields)
    assert not output.score_error
    return next(iter(output.scores.values()))


def asked(reference):
    return [{"question": "?", "answer": reference}]


REPLIES = [*map(json.loads, Path(__file__).with_name("replies.jsonl").read_text(encoding="utf-8").splitlines())]


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in REPLIES if "score" in case], ids=lambda case: case["reply"])
def test_a_reply_against_its_reference(case):
    output = scored(asked(case["answer"]), case["reply"], case["scorer"])
    name, score = next(iter(output.scores.items()))
    assert output.reasons[name]
    if case["score"] == "unclear":
        assert (score, output.unclear) == (0, [name])
    else:
        assert score == pytest.approx(case["score"], abs=1e-6)


@pytest.mark.parametrize("case", [case for case in REPLIES if "means" in case], ids=lambda case: case["reply"])
def test_the_option_or_class_that_a_reply_means(case):
    """Where it means none, it is unclear."""
    for right in case.get("classes", "ABC"):
        if "classes" in case:
            rows = [{"text": "x", "label": name} for name in (right, *case["classes"])]
        else:
            rows = [{"question": "Which is a tree?", "choices": case["options"], "answer": right}]
        output = scored(rows, case["reply"])
        assert next(iter(output.scores.values())) == (right == case["means"])
        assert bool(output.unclear) == (case["means"] is None)


@pytest.mark.slow
@needs_promptsets
def test_gsm8ks_own_solutions_are_right_also_in_the_form_of_openais_samples():
    plan = plan_for(str(PROMPTSETS / "gsm8k_full.jsonl"))
    for case, other in zip(plan.cases, plan.cases[1:], strict=False):
        for text, expected in [(case.references[0], 1), (other.references[0], None)]:
            output = output_of(text.replace("####", "A:"))
            same = text.split("####")[1].replace(",", "") == case.references[0].split("####")[1].replace(",", "")
            assert scored_by(plan.scoring, output, case).scores["number"] == (expected or same)


@pytest.mark.parametrize(
    ("question", "options", "text"),
    [
        ("Which?", ["A dog", "A Roman coin"], "The answer is: A Roman coin"),
        ("Which?", ["B. subtilis", "A. niger"], "A. niger"),
        ("Which?", ["Vitamin B", "Vitamin A"], "It is vitamin A."),
        ("Is it?", ["No", "Yes"], "Yes, there is no doubt"),
        ("Which is false?", ["1 < 2", "2 < 1"], "B is wrong. A is correct."),
    ],
)
def test_options_that_look_like_letters_or_verdicts(question, options, text):
    assert value([{"question": question, "choices": options, "answer": "B"}], text) == 1


def test_late_letters_are_options_where_the_question_lists_them():
    listed = "Shape?\n" + "\n".join(f"({letter}) shape {n}" for n, letter in enumerate("ABCDEFGHIJK"))
    assert value([{"input": listed, "target": each} for each in ("(K)", "(B)")], "The answer is K.") == 1
    assert plan_for(asked("Y") + asked("N")).scoring.deciding == "label"


@pytest.mark.parametrize(
    ("usual", "odd", "scorer"),
    [
        ("{}", "12 apples", "number"),
        ('{{"n": {}}}', "none", "json_record"),
        (r"\sqrt{{{}}}", "x^5 - x^4 + x^3 - x^2 + x - 1", "math"),
        ("Town {}", "m^2", "contains"),
    ],
)
def test_an_odd_reference_does_not_change_the_scorer(usual, odd, scorer):
    scoring = plan_for([row for n in range(20) for row in asked(usual.format(n))] + asked(odd)).scoring
    assert scoring.deciding == scorer
    assert scorer in ("math", "contains") or f"except 1 of 21, such as {odd!r}" in scoring.notes[0].text


@pytest.mark.parametrize("column", ["label", "answer"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tech.", 1),
        ("This is tech, not billing", 1),
        ("billing, shipping or tech", 0),
        ("not tech", 0),
        ("technical", 0),
        ("low tech", 0),
    ],
)
def test_the_class_that_a_reply_names(column, text, expected):
    assert (
        value([{"text": "x", column: each} for each in ("tech", "billing", "shipping", "low_tech")], text) == expected
    )


def test_labels_get_a_confusion_matrix_macro_f1_and_the_majority_baseline(tmp_path):
    truth, said = "aaaabbc", ["a", "a", "a", "b", "b", "a or b", "a"]
    plan = plan_for([{"text": f"t{n}", "label": f"class {each}"} for n, each in enumerate(truth)])
    backend = Scripted(lambda task: said[int(task.case_id) - 1].replace("a", "class a", 1).replace("b", "class b"))
    results = StoredRun(run_into(tmp_path, backend, plan.cases, "s"))
    found = report_of(results)
    summary, (matrix,) = found["summary"]["s"], found["breakdowns"].values()
    assert (summary["mean"], summary["macro_f1"], summary["majority"]) == pytest.approx(
        (4 / 7, (3 / 4 + 1 / 2 + 0) / 3, 4 / 7)
    )
    assert matrix["class b"] == {"class a": 0, "class b": 1, "class c": 0, "(several)": 1}
    assert "Confusion matrix" in page_of(results) and "label: it names" in page_of(results)


def test_json_fields_get_a_table(tmp_path):
    plan = plan_for([{"question": f"q{n}", "answer": {"city": "Bern", "n": n}} for n in range(4)])
    results = StoredRun(run_into(tmp_path, Scripted(lambda task: '{"city": "Bern", "n": 0}'), plan.cases, "s"))
    assert next(iter(report_of(results)["breakdowns"].values())) == {"n": {"s": 0.25}, "city": {"s": 1}}


@pytest.mark.parametrize(
    "reference", ['{"city":"Bern"}', '{"type": "cat"}', '{"title": "Dune"}', "42", '{"type": "string", "size": 1}']
)
def test_a_reference_that_is_no_schema_is_an_error(reference):
    with pytest.raises(RequestError, match="no JSON schema"):
        plan_for(asked(reference), "json_schema")


@pytest.mark.parametrize(("text", "opened"), [("<think>It is Oslo", False), ("It is Oslo", True)])
def test_a_reply_that_is_cut_off_while_thinking_has_no_answer(text, opened):
    rows = [{"question": "?", "answer": "Oslo", "__expected": "not-contains: Bern"}]
    output = scored(rows, text, finish_reason="length", in_reasoning=opened)
    assert set(output.scores.values()) == {0} and output.faults == ["cut_off", "still_thinking"]
    assert "while thinking" in output.reasons["contains"]


CALL = {"name": "weather", "arguments": {"city": "Bern", "days": 2}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<tool_call>\n{"arguments": {"days": 2, "city": "Bern"}, "name": "weather"}\n</tool_call>', 1),
        (f"<tool_call>{json.dumps([CALL])}</tool_call>", 1),
        ('{"name": "weather", "parameters": {"city": "Bern", "days": 2}}', 1),
        (json.dumps(CALL).replace("Bern", "Oslo"), 0),
        (json.dumps([CALL, CALL]), 0),
        ("The weather in Bern for 2 days", 0),
    ],
)
def test_tool_calls(text, expected):
    call = {"id": "1", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert scored([{"messages": turns}], text).scores["tool_calls"] == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("Hi!", 1), ("<tool_call>{'name': 'weather'}</tool_call>", 0), ('[weather(city="Bern")]', 0)]
)
def test_a_broken_call_is_wrong_where_no_call_is_wanted(text, expected):
    assert value(asked("Hello!"), text, "tool_calls") == expected


@pytest.mark.parametrize(
    ("check", "passing", "failing"),
    [
        ("Paris", " Paris", "paris"),
        ("Note: 10:30", "Note: 10:30", "10:30"),
        ("contains: Par", "In Paris", "in paris"),
        ("not-icontains: {{city}}", "Bern", "PARIS"),
        ("contains-any: a, b,", "b", "c"),
        ('contains-all: "1,000", m', "1,000 m", "1 000 m"),
        ({"type": "icontains-all", "value": ["a,", "b"]}, "A, B", "A B"),
        ("starts-with: Yes", "Yes, sir", "Oh Yes"),
        (r"regex: ^\d+$", "12", "12a"),
        ("is-json", "[1]", "[1"),
        ({"type": "is-json", "value": {"required": ["a"]}}, '{"a": 1}', '{"b": 1}'),
        ("contains-json", 'It is {"a": 1}.', "It is {a}."),
        ({"type": "equals", "value": {"a": 1}}, '{ "a":1 }', '{"a": 2}'),
        ("levenshtein(1): cat", "cut", "cute"),
        ({"type": "word-count", "value": {"max": 2}}, "a b", "a b c"),
    ],
    ids=str,
)
def test_assertions(check, passing, failing):
    row = {"question": "?", "city": "Paris"}
    rows = [row | {"__expected": check} if isinstance(check, str) else {"vars": row, "assert": [check]}]
    assert (value(rows, passing), value(rows, failing)) == (1, 0)


def test_all_of_a_rows_assertions_must_pass():
    output = scored([{"question": "?", "__expected1": "contains: a", "__expected2": "contains: b"}], "a")
    assert (output.scores["assert"], output.reasons["assert"]) == (0, "fails contains 'b'")


@pytest.mark.parametrize("threshold", [{"threshold": 0.5}, {"__threshold": "0,5"}])
def test_a_threshold_lets_a_share_of_the_assertions_pass(threshold):
    rows = [{"question": "?", "__expected1": "contains: a", "__expected2": "contains: b"} | threshold]
    assert (value(rows, "a"), value(rows, "c")) == (1, 0)
    assert "Not used" not in plan_for(rows).notes[0].text


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ({"__expected": "javascript: output.length < 9"}, "'javascript' is not supported"),
        ({"assert": [{"type": "similar", "value": "kind"}]}, "'similar'"),
        ({"assert": [{"type": "contains", "value": "file://x.py"}]}, "from a file"),
        ({"assert": [{"type": "contains", "value": "a", "transform": "output.trim()"}]}, "transform"),
        ({"__expected": "contains:"}, "needs a value"),
        ({"__expected": "contains-all: ,"}, "needs a value"),
        ({"__expected": "a", "threshold": 30}, "a share from 0 to 1"),
    ],
)
def test_an_assertion_that_we_cannot_check_is_an_error(check, cause):
    with pytest.raises(RequestError, match=cause):
        plan_for([{"question": "?"} | check])


@pytest.mark.slow
def test_mathematics_that_hangs_costs_one_score_and_works_on_any_thread(monkeypatch):
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "_SECONDS", 0.5)
        assert value(asked(r"\frac{1}{2}"), r"\boxed{9^{9^{9^{9}}}}", "math") == 0
    thread = threading.Thread(target=lambda: found.append(value(asked(r"\frac{1}{2}"), "0.5", "math")))
    thread.start()
    thread.join()
    assert found == [1]
