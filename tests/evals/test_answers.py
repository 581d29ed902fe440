"""A reply is scored by the answer that it means."""

import json
import threading

import pytest

from evals.analysis.results import Results
from evals.reports.formats import as_dict
from evals.reports.report import report
from evals.runs.plan import make_plan
from evals.scorers import symbolic
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.settings import Settings
from tests.evals.fakes import Scripted, output_of, run_into, scored_by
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


@pytest.mark.parametrize(
    ("scorer", "text", "reference", "expected"),
    [
        (None, "C, because it is a bird.", "A", 0),
        (None, "B", "(B)", 1),
        (None, "<think>Maybe Oslo? No.</think>Bern", "Oslo", 0),
        (None, "Maybe Oslo? No.</think>\n\nBern", "Oslo", 0),
        (None, "Bern", "<think>Oslo or Rome, let me think for a while</think>Bern", 1),
        (None, '{"from":"Oslo","to":"Bern"}', '{"from":"Bern","to":"Oslo"}', 0),
        (None, 'Sure:\n```json\n{"to": "Bern", "n": 1.0, "x": 2}\n```', '{"n": 1, "to": "Bern"}', 1),
        (None, '{"a": {"b": true, "c": [1, 2]}}', '{"a": {"b": 1, "c": [1, 2]}}', 0.5),
        (None, '{"a": {"to": "Bern"}, "b": ', '{"to": "Bern"}', 0),
        (None, r"So $\sqrt{12}$", r"\boxed{2\sqrt{3}}", 1),
        (None, r"\boxed{2}", r"2\sqrt{3}", 0),
        ("math", "x^2 + 2x + 1", "(x+1)^2", 1),
        ("math", "The answer is 0.5", r"\frac{1}{2}", 1),
        ("contains", "It is -7", "7", 0),
        ("contains", "It is \N{MINUS SIGN}7", "-7", 1),
        ("contains", "It is 1/7, or .7", "7", 0),
        ("contains", "pages 5-7", "7", 1),
        ("number", "1/2", "2", 0),
        ("number", r"\boxed{2\sqrt{3}}", "2", 0),
        ("number", r"It is $2\sqrt{3}$", "3", 0),
        ("number", "It is 2^3", "3", 0),
        ("number", r"\boxed{2\pi}", "2", 0),
        ("number", "3/4", "1/4", 0),
        ("number", r"\boxed{12{,}500}", "12500", 1),
        ("number", r"\boxed{\$12,\!500 \text{ dollars}}", "12500", 1),
        ("number", "1.5e-3", "0.0015", 1),
        ("number", r"$1.5 \times 10^{3}$", "1500", 1),
        ("number", "0.25", "1/4", 1),
        ("number", r"\boxed{x = -\dfrac{1}{4}}", "-0.25", 1),
        ("number", "2 1/2 cups", "2.5", 1),
        ("number", "It is 12 m^2.", "12", 1),
        ("number", "#### 1. Add them\n4 + 5\nThe answer is 9.", "9", 1),
        ("number", "#### 2) Add\n4 + 5 = 9", "9", 1),
        ("number", "The answer is 4 + 5 = 9, after 2 steps.", "9", 1),
        ("number", "The answer is 3 a day.\nSo 3*6=<<3*6=18>>18\nA: 18", "#### 18", 1),
        ("number", "1/0", "1", 0),
        ("number", "The answer is \N{EN DASH}7.", "7", 0),
        ("number", "Here is the answer:\n\n1. Left: 16 - 7 = 9\n2. Money: 9 * 2 = 18", "18", 1),
        ("number", "**Answer:**\n\n16 - 7 = 9 eggs\n9 * 2 = 18", "18", 1),
        ("number", "**Answer:**\n\n**18 dollars**\nIt took 2 steps.", "18", 1),
        ("number", "Answer: 9 eggs x $2 = $18", "18", 1),
        ("number", "The answer is 9 eggs because 16 - 9 = 7", "9", 1),
        ("number", "The answer is 18.\n18 / 2 = 9", "18", 1),
        ("number", r"The answer is \(18\), from 9 eggs.", "18", 1),
        ("number", '{"answer": 18, "confidence": 0.9}', "18", 1),
        ("number", "<answer>18</answer> in 2 steps", "18", 1),
        ("number", "18\n\nShe sells 9 eggs at $2.", "18", 1),
        ("number", "The answer is 18.\n\nQ: 3 and 2?\nA: The answer is 5.", "18", 1),
        ("number", "She has 9.\nQuestion: and twice that?\n18", "18", 1),
        ("number", "The answer is 18 or 19", "18", 0),
        ("number", "18 or 19", "19", 0),
        ("number", "The answer is 0.25 or 25%", "1/4", 1),
        ("number", "The answer is 18 million", "18", 0),
        ("number", "About $1.5 million", "1500000", 1),
        (None, "12.5%", "12,5%", 1),
        ("math", "The answer is 7.\n\nProblem: 1 + 1?\n\\boxed{2}", "7", 1),
        ("contains", "It is O\N{RIGHT SINGLE QUOTATION MARK}Neill", "O'Neill.", 1),
        ("contains", "STRASSE", "Straße", 1),
        (None, "] ] ]", "] ]", 0),
        (None, "Here:\n```json\n[1, 2]\n```", "[1, 2]", 1),
        (None, 'See [1]: {"a": 2}', '{"a": 2}', 1),
        ("rouge_l", "the cat was under the bed", "the cat was found under the big bed", 6 / 7),
        ("rouge_l", "b a", "a b", 0.5),
    ],
)
def test_a_reply_against_its_reference(scorer, text, reference, expected):
    assert value(asked(reference), text, scorer) == pytest.approx(expected)


@needs_promptsets
def test_gsm8ks_own_solutions_are_right_also_in_the_form_of_openais_samples():
    plan = plan_for(str(PROMPTSETS / "gsm8k_full.jsonl"))
    for case, other in zip(plan.cases, plan.cases[1:], strict=False):
        for text, expected in [(case.references[0], 1), (other.references[0], None)]:
            output = output_of(text.replace("####", "A:"))
            same = text.split("####")[1].replace(",", "") == case.references[0].split("####")[1].replace(",", "")
            assert scored_by(plan.scoring, output, case).scores["number"] == (expected or same)


@pytest.mark.parametrize(
    ("text", "picked"),
    [
        *((text, "B") for text in ("B", "b", "(B)", "**B**", "B. elm", "B) because", "Elm", "It is the elm.")),
        *((text, "B") for text in ("The answer is B.", "A tree? Answer: (b)", r"\boxed{B}", "I think B is right")),
        *((text, "B") for text in ("A tree is an elm", "Not tin, but elm", "It is not A. The correct option is B")),
        ("A", "A"),
        ("A because it is hard", "A"),
        ("The answer is A since tin grows", "A"),
        ("red elm", "C"),
        ("B is incorrect. C is correct.", "C"),
        ("Elm is tempting, but I pick C.", "C"),
        ("A is wrong. It is the elm (B).", "B"),
        ("Tin and red elm are wrong.\n\nFinal Answer: $B$", "B"),
        ("Tin is a metal, and red elm is rare. So B is correct.", "B"),
        ("The answer is B, and A is a metal", "B"),
        ("B. elm\nTin is a metal.", "B"),
        ("Elm. Tin is a metal.", "B"),
        ("B\n\nQuestion: Which is a metal?\nA. tin\nB. elm\nAnswer: A", "B"),
        ("Question: Which is a tree?\nAnswer: B", "B"),
        ("答案是B", "B"),
        *(
            (text, None)
            for text in ("B & C", "B\nC", "B, or maybe C", "B is correct. C is correct.", "Not B", "It is a")
        ),
        ("A. tin is a metal\nB. elm is a tree", None),
        *(
            (text, None)
            for text in ("A or B", "A, B", "tin or elm", "A. tin\nB. elm\nC. red elm", "I do not know", "E")
        ),
    ],
)
def test_the_option_that_a_reply_picks(text, picked):
    for letter in "ABC":
        rows = [{"question": "Which is a tree?", "choices": ["tin", "elm", "red elm"], "answer": letter}]
        assert value(rows, text) == (letter == picked)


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
    ("classes", "text", "named"),
    [
        ((True, False), "Yes, there is no doubt.", True),
        ((True, False), "I have no idea.", None),
        ((True, False), "No it is not", False),
        ((True, False), "No\nThe passage says so.", False),
        (("good", "bad", "fair"), "It is not at all good", None),
        (("good", "bad", "fair"), "Good (not bad or fair)", "good"),
        (("good", "bad", "fair"), "Not bad, good", "good"),
        (("good", "bad", "fair"), "Good. It has no bad words.", "good"),
        (("spam", "not spam"), "It isn't spam", "not spam"),
        ((1.0, 0.0), "1", 1.0),
        (("İade", "Kargo"), "İade", "İade"),
    ],
)
def test_negations_and_spellings_of_classes(classes, text, named):
    for right in classes:
        assert value([{"text": "x", "label": each} for each in (right, *classes)], text) == (right == named)


@pytest.mark.parametrize(
    ("usual", "odd", "scorer"),
    [
        ("{}", "12 apples", "number"),
        ('{{"n": {}}}', "none", "json_fields"),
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
    results = Results(run_into(tmp_path, backend, plan.cases, "s"))
    found = as_dict(results)
    summary, (matrix,) = found["summary"]["s"], found["breakdowns"].values()
    assert (summary["mean"], summary["macro_f1"], summary["majority"]) == pytest.approx(
        (4 / 7, (3 / 4 + 1 / 2 + 0) / 3, 4 / 7)
    )
    assert matrix["class b"] == {"class a": 0, "class b": 1, "class c": 0, "(several)": 1}
    assert "Confusion matrix" in report(results) and "label: it names" in report(results)


def test_json_fields_get_a_table(tmp_path):
    plan = plan_for([{"question": f"q{n}", "answer": {"city": "Bern", "n": n}} for n in range(4)])
    results = Results(run_into(tmp_path, Scripted(lambda task: '{"city": "Bern", "n": 0}'), plan.cases, "s"))
    assert list(as_dict(results)["breakdowns"].values()) == [{"n": {"s": 0.25}, "city": {"s": 1}}]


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


def test_mathematics_that_hangs_costs_one_score_and_works_on_any_thread(monkeypatch):
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "_SECONDS", 0.5)
        assert value(asked(r"\frac{1}{2}"), r"\boxed{9^{9^{9^{9}}}}", "math") == 0
    thread = threading.Thread(target=lambda: found.append(value(asked(r"\frac{1}{2}"), "0.5", "math")))
    thread.start()
    thread.join()
    assert found == [1]
