"""No set wins because we cut off, truncated or sampled its rival, and no gate passes what would not ship."""

import json
import math
import random

import pytest
from transformers import GenerationConfig

import evals
from evals.types.sets import parse_axis
from handler_core import HandlerError
from tests.evals.mock_server import completion, mock_server, question_of
from tests.evals.test_cli import cli
from tests.models import save_tiny

ROWS = [{"question": f"q{n}", "answer": f"q{n}", "mine": f"q{n}" if n > 2 else "no"} for n in range(24)]
PROSE = " ".join(random.Random(0).choices([f"{n:x}" for n in range(5000)], k=150))


def against_mine(server, rows=ROWS, **rival):
    sets = {"rival": {"endpoint": server.url} | rival, "mine": {"replies": "mine"}}
    return evals.evaluate(rows, sets, scorers="contains" if rows is ROWS else None, progress=False)


def needs(tokens, *, thinks):
    def answer(body):
        if body["max_tokens"] >= tokens:
            return completion(question_of(body), tokens=tokens)
        return completion(None if thinks else PROSE, "length", body["max_tokens"])

    return answer


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "thinks"), [(600, True), (9000, True), (3000, False)])
def test_a_reply_gets_room_to_end(tokens, thinks):
    with mock_server(needs(tokens, thinks=thinks)) as server:
        assert against_mine(server).summary["mean"].to_dict() == {"rival": 1, "mine": 0.875}


@pytest.mark.slow
def test_longer_replies_are_reused_and_a_stated_limit_gets_its_own(tmp_path):
    with mock_server(needs(600, thinks=False)) as server:
        for limit, ending, most in ((None, "stop", 48), (None, "stop", 6), (256, "length", 30)):
            server.bodies.clear()
            run = evals.evaluate(
                ROWS, common={"max_new_tokens": limit}, endpoint=server.url, out=tmp_path, progress=False
            )
            assert {*run.outputs["finish_reason"]} == {ending} and len(run.outputs) == 24 and len(server.bodies) <= most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "thinks", "rival", "cause"),
    [
        (ROWS, True, {"max_new_tokens": 64}, "still thinking"),
        (ROWS, False, {}, "nobody stated"),
        ([{"question": row["question"], "mine": row["question"]} for row in ROWS], False, {}, "nobody stated"),
    ],
)
def test_a_win_that_our_limit_explains_is_no_win(rows, thinks, rival, cause):
    with mock_server(needs(10**6, thinks=thinks)) as server:
        found = against_mine(server, rows, **rival).to_dict()
    assert found["recommended"] is None and found["verdicts"][0]["outcome"] == "unclear"
    assert "Ship" not in found["recommendation"] and cause in found["recommendation"]
    assert len(server.bodies) <= 24 + 2 * 3  # only three replies of a set that never ends are tried at length


def test_a_win_that_rests_on_a_stated_limit_says_so():
    with mock_server(needs(600, thinks=False)) as server:
        found = against_mine(server, max_new_tokens=64).to_dict()
    assert found["recommended"] == "mine"
    assert all(
        "rests on the token limit" in text for text in (found["recommendation"], found["verdicts"][0]["sentence"])
    )


def test_ollama_gets_the_context_that_a_row_needs_or_the_row_fails():
    def answer(body):
        if "messages" not in body:
            return {"model_info": {"llama.context_length": 16384}}
        read = min(len(question_of(body)) // 2, body["options"].get("num_ctx", 4096))
        return {"message": {"content": str(read)}, "prompt_eval_count": read}

    routes = {"/api/version": {"version": "0.9"}, "/api/tags": {"models": [{"name": "m:latest"}]}}
    with mock_server(answer, routes) as server:
        outputs = evals.evaluate(["a " * 6042, "b " * 20000], endpoint=server.root, progress=False).outputs
    assert outputs["text"][0] == "6042" and "does not fit" in outputs["error"][1]


def test_the_sets_of_a_run_sample_alike_where_nothing_is_stated(tiny_dir, tmp_path):
    save_tiny(tmp_path / "sampling")
    GenerationConfig(do_sample=True, temperature=1.5, max_new_tokens=8).save_pretrained(tmp_path / "sampling")

    def refuses_temperature(body):
        return (
            (400, {"error": {"message": "Unsupported: temperature", "param": "temperature"}})
            if "temperature" in body
            else "a"
        )

    with mock_server(lambda body: "a") as server, mock_server(refuses_temperature) as strict:
        sets = {"hosted": {"endpoint": server.url}, "strict": {"endpoint": strict.url}, "local": {"model": tiny_dir}}
        sets["other"] = {"model": tmp_path / "sampling"}
        run = evals.evaluate(ROWS[:4], sets, common={"max_new_tokens": 8}, progress=False)
        texts = run.outputs.groupby("set")["text"].apply(list)
        assert {body["temperature"] for body in server.bodies} == {0} and texts["other"] == texts["local"]
        assert texts["strict"] == ["a"] * 4 and any("refuses temperature" in note for note in run.to_dict()["notes"])
        with pytest.raises(HandlerError, match="Unsupported: temperature"):
            evals.evaluate(ROWS[:2], {"stated": {"endpoint": strict.url, "temperature": 0}}, progress=False)


@pytest.mark.parametrize("failure", [completion("", "error"), completion(None), {"error": {"message": "overloaded"}}])
def test_a_failure_with_the_status_200_is_tried_again_and_never_scored(failure):
    tried = set()

    def answer(body):
        is_new = question_of(body) not in tried
        tried.add(question_of(body))
        return failure if is_new or question_of(body) == "q5" else question_of(body)

    with mock_server(answer) as server:
        summary = against_mine(server).summary
    assert summary.loc["rival", ["mean", "errors"]].tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ((403, {"error": {"message": "flagged by moderation"}}), "flagged by moderation"),
        ((504, {"error": {"message": "upstream timed out"}}), "upstream timed out"),
        (completion("q0", logprob=-math.inf), None),
        (completion("q0 \ud83d"), None),
    ],
)
def test_one_row_does_not_end_the_run(tmp_path, reply, error):
    with mock_server(lambda body: reply if question_of(body) == "q0" else question_of(body)) as server:
        for _ in range(2):
            outputs = evals.evaluate(ROWS, endpoint=server.url, concurrency=1, out=tmp_path, progress=False).outputs
            assert outputs["error"].count() == bool(error) and (not error or error in outputs["error"][0])
    assert cli("report", tmp_path).exit_code == 0


def test_a_bad_key_stops_at_once():
    with mock_server(lambda body: (403, {"error": {"message": "bad key"}})) as server:
        with pytest.raises(HandlerError, match="HANDLER_ENDPOINT_KEY"):
            evals.evaluate(ROWS, endpoint=server.url, concurrency=1, progress=False)
        assert len(server.bodies) <= 6


def logged(path, rows, **options):
    evals.evaluate(rows, {"old": {"replies": "a"}, "new": {"replies": "b"}}, out=path, progress=False, **options)
    return path


def test_an_incomplete_run_fails_the_gate(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"w{n}"} | dict.fromkeys("ab", f"w{n}") for n in range(40)]
    assert cli("compare", logged(tmp_path / "whole", rows)).exit_code == 0
    lines = (tmp_path / "whole/results.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "whole/results.jsonl").write_text("".join(lines[:-5]))
    assert cli("compare", tmp_path / "whole").exit_code == 1
    failed = [row | dict.fromkeys("ab") if n % 2 else row for n, row in enumerate(rows)]
    assert cli("compare", logged(tmp_path / "failed", failed)).exit_code == 1


def test_what_would_stop_a_ship_fails_the_gate(tmp_path):
    records = [json.dumps({"id": n}) for n in range(30)]
    rows = [{"question": f"q{text}", "answer": text, "a": text, "b": f"Sure! Here it is: {text}"} for text in records]
    done = cli("compare", logged(tmp_path / "json", rows))
    assert done.exit_code == 1 and "json fell from 1.000 to 0.000" in done.stdout

    labels = ["fraud"] * 8 + ["ok", "spam"] * 50
    old = ["ok" if n > 80 else label for n, label in enumerate(labels)]
    rows = [
        {"text": f"t{n}", "label": label, "a": old[n], "b": label.replace("fraud", "ok")}
        for n, label in enumerate(labels)
    ]
    done = cli("compare", logged(tmp_path / "classes", rows))
    assert done.exit_code == 1 and "regression:" in done.stdout


def test_each_score_is_checked_and_no_repeated_flag_is_dropped(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"w{n}", "a": f"w{n}", "b": f"It is w{n}"} for n in range(30)]
    logged(tmp_path, rows, scorers=["contains", "exact"])
    assert cli("compare", tmp_path, "--score", "contains").exit_code == 0
    assert cli("compare", tmp_path, "--score", "exact", "--score", "contains").exit_code == 1
    for flags in (
        ["report", tmp_path, "--by", "a", "--by=b"],
        ["run", "example", "--common", "top_k=1", "--common", "top_k=2"],
    ):
        with pytest.raises(HandlerError, match="given twice"):
            cli(*flags)


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("system=Be brief, and kind.", None),
        ("system=Write 1,000 words.", None),
        ("template=Given {context}, answer {question}", None),
        ('system="Be brief, and kind.", "Be long."', ["Be brief, and kind.", "Be long."]),
        ("system=Be brief.,Be kind.", ["Be brief.", "Be kind."]),
        ("template={question},Answer briefly: {question}", ["{question}", "Answer briefly: {question}"]),
    ],
)
def test_a_grid_splits_no_sentence(axis, values):
    if values:
        assert parse_axis(axis)[1] == values
    else:
        with pytest.raises(HandlerError, match="For one text, write"):
            parse_axis(axis)
