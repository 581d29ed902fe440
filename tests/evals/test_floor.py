"""The set `no_llm`, and examples that are picked for each row."""

import json
import random
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import evals
from evals.analysis import analyze
from evals.floor import embedding
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from handler_core.errors import LoadError, RequestError
from tests.evals.applying import Model, applied, evaluated
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.evals.test_mapping import plan, run
from tests.helpers import PROMPTSETS, ROOT, needs_promptsets

REQUESTS = ROOT / "examples/requests.csv"
WORDS = {
    "billing": ["invoice", "refund", "charged", "payment", "price", "card"],
    "shipping": ["parcel", "courier", "delivery", "tracking", "arrived", "depot"],
    "defect": ["broken", "crack", "smells", "leaks", "rattles", "flickers"],
}


def tickets(count, seed):
    draw = random.Random(seed)
    labels = [[*WORDS][n % 3] for n in range(count)]
    return [
        {"text": f"{seed}{n:03} {' '.join(draw.sample(WORDS[label], 3))}", "label": label}
        for n, label in enumerate(labels)
    ]


def label_of(task):
    text = task.prompt.messages[-1]["content"]
    return next(label for label, words in WORDS.items() if any(word in text for word in words))


@pytest.fixture
def train(tmp_path):
    return write_rows(tmp_path / "train.jsonl", tickets(30, 1))


def stored(path):
    return StoredRun(RunFolder(path))


def test_the_floor_is_a_logistic_regression_that_saw_no_test_row(tmp_path):
    rows, test = tickets(30, 1), tickets(12, 2)
    copies = [test[0] | {"label": "defect"}, {"text": test[1]["text"].upper() + "s", "label": "defect"}]
    run(tmp_path / "run", label_of, test, train=write_rows(tmp_path / "train.jsonl", rows + copies))

    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True).fit(texts)
    model = LogisticRegression(C=30, class_weight="balanced").fit(
        vectorizer.transform([*texts, *WORDS]), [*labels, *WORDS]
    )
    asked, outputs = vectorizer.transform(row["text"] for row in test), stored(tmp_path / "run").by_set["no_llm"]
    assert [output.text for output in outputs] == [*model.predict(asked)]
    assert [output.confidence for output in outputs] == pytest.approx(model.predict_proba(asked).max(1), abs=0.01)
    (file,) = (tmp_path / "run").glob("index-*.npz")
    assert {array.dtype.kind for array in np.load(file, allow_pickle=False).values()} <= {"f", "u"}


def test_two_classes_and_other_tasks_have_a_floor_too(tmp_path):
    two = [[row for row in tickets(30, seed) if row["label"] != "defect"] for seed in (1, 2)]
    found = run(tmp_path / "a", label_of, two[0], train=write_rows(tmp_path / "two.jsonl", two[1]))
    assert found["summary"]["no_llm"]["mean"] == 1
    rows = [{"question": "Who wrote Faust?", "answer": "Goethe"}, {"question": "Where is Oslo?", "answer": "Norway"}]
    test = [
        {"question": "Tell me where Oslo lies.", "answer": "Norway"},
        {"question": "Faust is by?", "answer": "Goethe"},
    ]
    run(tmp_path / "b", lambda task: "?", test, train=write_rows(tmp_path / "questions.jsonl", rows))
    assert [output.text for output in stored(tmp_path / "b").by_set["no_llm"]] == ["Norway", "Goethe"]


@pytest.mark.parametrize(
    ("right", "noise", "leader", "words"),
    [
        (0.5, 0, "no_llm", "is worse than no_llm"),
        (1, 0, "no_llm", "is no better than no_llm"),
        (1, 0.03, "a", "is not shown to be better than no_llm"),
        (1, 0.5, "a", "earns its place"),
    ],
)
def test_the_verdict_says_where_the_model_stands_against_the_floor(tmp_path, train, right, noise, leader, words):
    test = tickets(60, 2)
    for row in test[: round(60 * noise)]:  # the floor cannot know these
        row["text"] = row["text"].split()[0] + " invoice parcel crack"

    def write(task):
        at = int(task.case_id) - 1
        return test[at]["label"] if at >= 60 * (1 - right) else "billing"

    found = run(tmp_path / "run", write, test, train=train, sets={"a": {}})
    assert analyze(stored(tmp_path / "run")).recommendation.leader == leader and words in found["recommendation"]


def test_the_floor_is_no_baseline_and_fails_no_gate(tmp_path):
    train = write_rows(
        tmp_path / "train.jsonl", [row | {"label": [*WORDS][n // 10]} for n, row in enumerate(tickets(30, 1))]
    )
    rows = [row | {"a": row["label"], "b": row["label"]} for row in tickets(30, 2)]
    for name in "ab":
        evals.evaluate(rows, {name: {"replies": name}}, train=train, out=tmp_path / "run", progress=False)
    assert stored(tmp_path / "run").set_names == ["a", "b", "no_llm"]
    assert cli("compare", tmp_path / "run").exit_code == 0
    assert cli("compare", tmp_path / "run", "--set", "no_llm").exit_code == 1


def test_the_floor_answers_the_rows_that_a_race_needed_and_can_be_left_out(tmp_path, train):
    rows = [row | {"a": row["label"], "b": "none"} for row in tickets(300, 2)]
    sets = {"a": {"replies": "a"}, "b": {"replies": "b"}}
    run(tmp_path / "race", None, rows, sets=sets, train=train, until_sure=True)
    raced = stored(tmp_path / "race")
    assert raced.is_finished and len(raced.by_set["no_llm"]) == len(raced.by_set["a"]) < 300
    assert [*run(tmp_path / "bare", None, rows, sets=sets, train=train, embedder="none")["summary"]] == ["a", "b"]


def test_the_floor_ships_as_a_handler_that_holds_no_row(tmp_path, train):
    run(tmp_path / "run", lambda task: "billing", tickets(60, 2), train=train, template="Sort this: {text}")
    result = cli("export", tmp_path / "run", "--out", tmp_path / "out", "--accuracy", 0.9, "--verify")
    assert result.exit_code == 0 and "8 of 8" in result.output
    handler = runpy.run_path(tmp_path / "out/handler.py")["EndpointHandler"]()
    (reply,) = handler({"inputs": "courier depot parcel"})
    assert reply["generated_text"] == "shipping" and reply.keys() == {"generated_text", "confidence", "abstain"}
    assert json.loads(np.load(tmp_path / "out/index.npz")["catalog"].tobytes())["inputs"] == []
    with pytest.raises(RequestError, match="cannot carry"):
        cli("export", tmp_path / "run", "--out", tmp_path / "other", "--set", "no_llm", "--to", "model")


def test_each_row_gets_its_nearest_training_rows_the_nearest_last(tmp_path, train, monkeypatch):
    test, rows = tickets(6, 2), tickets(30, 1)
    asked = run(tmp_path / "run", label_of, test, train=train, shots=3, pick="nearest")["asked"]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
    vectors = vectorizer.fit_transform(row["text"] for row in rows)
    assert len(asked) == 6
    for task in asked:
        *examples, last = (message["content"] for message in task.prompt.messages)
        likeness = (vectors @ vectorizer.transform([last]).T).toarray()[:, 0]
        assert examples == [part for at in likeness.argsort()[-3:] for part in rows[at].values()]
    monkeypatch.setattr("handler_core.retrieval.embedders.NgramEmbedder.encode", None)  # reading a run embeds nothing
    assert stored(tmp_path / "run").as_sent(asked[0].case_id).messages == asked[0].prompt.messages
    with pytest.raises(RequestError, match="needs training rows"):
        plan(test, shots=3, pick="nearest")


def test_nearest_examples_ship_and_a_target_that_cannot_carry_them_refuses(tmp_path, tiny_dir, train, minilm):
    options = {"train": train, "shots": 2, "pick": "nearest", "common": {"max_new_tokens": 8}, "dtype": "float32"}
    evals.evaluate(tickets(8, 2), {"a": {}}, model=str(tiny_dir), out=tmp_path / "run", progress=False, **options)
    assert stored(tmp_path / "run").sets[0].index.catalog.embedder == minilm
    result = cli("export", tmp_path / "run", "--set", "a", "--out", tmp_path / "out", "--verify")
    assert "8 of 8" in result.output and "holds 30 training rows" in result.output
    with pytest.raises(RequestError, match="cannot carry"):
        cli("export", tmp_path / "run", "--set", "a", "--out", tmp_path / "other", "--to", "generation-config")


def copying(task):
    """Answer as the last example does."""
    text = task.prompt if isinstance(task.prompt, str) else " ".join(turn["content"] for turn in task.prompt.messages)
    return max(WORDS, key=text.rfind)


def test_a_class_that_only_the_training_rows_have_is_not_read_as_another(tmp_path):
    lost = [{"text": f"stolen wallet {n} missing", "label": "billing lost"} for n in range(8)]
    train = write_rows(tmp_path / "train.jsonl", tickets(30, 1) + lost)
    found = evaluated(tmp_path / "run", Model(), tickets(9, 2), train=train)
    new = write_rows(tmp_path / "new.jsonl", [{"text": "wallet stolen"}])
    applied(found, Model(), new, tmp_path / "out.jsonl", "no_llm")
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == "billing lost"


def test_the_floor_is_judged_on_unseen_rows_and_says_which_class_it_lacks(tmp_path):
    shared = [{"text": f"stolen wallet {n} missing", "label": "lost"} for n in range(8)]
    rows, train = tickets(30, 2) + shared, write_rows(tmp_path / "train.jsonl", tickets(30, 1) + shared)
    found = run(tmp_path / "run", lambda task: rows[int(task.case_id) - 1]["label"], rows, train=train)
    assert "no_llm (1.000)" in found["recommendation"] and "no_llm never answers lost" in " ".join(found["notes"])


def test_a_searchs_winner_that_is_named_again_keeps_its_recipe(tmp_path):
    found = evaluated(tmp_path, Model(copying), rows := tickets(80, 1), tune=True).set_named("tuned")
    again = evaluated(tmp_path, Model(copying), rows, "a", "tuned")
    assert again.set_named("tuned").values == found.values and again.means("label")["tuned"] > 0.9


def test_a_tuning_tries_nearest_examples_and_adds_the_floor(tmp_path):
    found = run(tmp_path, copying, tickets(80, 1), tune=True)
    tuned = stored(tmp_path)
    assert tuned.set_names == ["default", "tuned", "no_llm"] and found["summary"]["tuned"]["mean"] > 0.9
    index = tuned.set_named("tuned").index
    assert not any(case.question in text for case in tuned.cases.values() for text in index.catalog.inputs)


@pytest.mark.parametrize(
    "fixed", [{"shots": 0}, {"shots": 2}, {"mode": "chat"}, {"prefill": "Class:"}, {"temperature": 0.5}]
)
def test_a_tuning_keeps_what_the_user_fixed(tmp_path, fixed):
    asked = run(tmp_path, copying, tickets(40, 1), tune=True, common=fixed)["asked"]
    tuned = stored(tmp_path).set_named("tuned")
    if "shots" in fixed:
        assert len(tuned.examples) == fixed["shots"] and not tuned.nearest
        assert all(
            len(task.prompt.messages) <= 2 + 2 * fixed["shots"] for task in asked if not isinstance(task.prompt, str)
        )
    else:
        assert fixed.items() <= tuned.values.items()


def test_swapped_labels_are_suspect_in_both_files_and_a_weak_models_mistakes_are_not(tmp_path):
    test, rows = tickets(45, 2), tickets(45, 1)
    test[3]["label"], rows[7]["label"] = "defect", "billing"
    run(tmp_path / "run", lambda task: "billing", test, train=write_rows(tmp_path / "train.jsonl", rows))
    report = analyze(stored(tmp_path / "run"))
    assert [(found.case_id, found.answer) for found in report.suspects] == [("4", "billing")]
    assert [(found.case_id, found.answer, found.is_training_row) for found in report.other_suspects] == [
        ("8", "shipping", True)
    ]


def test_without_the_hub_the_run_goes_on_and_says_so(tmp_path, train, minilm, monkeypatch):
    def unreachable(name):
        raise LoadError("no network")

    monkeypatch.setattr(embedding, "CachedEmbedder", unreachable)
    found = run(tmp_path / "run", label_of, tickets(9, 2), train=train)
    assert found["summary"]["no_llm"]["mean"] == 1 and "character n-grams" in " ".join(found["notes"])


def test_english_takes_minilm_and_few_rows_of_a_clean_file_are_suspect(tmp_path, minilm):
    rows = pd.read_csv(REQUESTS).sample(frac=1, random_state=0).to_dict("records")
    found = run(
        tmp_path / "run", lambda task: "defect", rows[:40], train=write_rows(tmp_path / "train.jsonl", rows[40:])
    )
    report = analyze(stored(tmp_path / "run"))
    assert minilm in report.manifest.sets[-1].info.model and found["summary"]["no_llm"]["mean"] >= 0.85
    assert len(report.suspects + report.other_suspects) <= 1


def test_runs_at_one_time_share_one_sentence_model(minilm):
    from sentence_transformers import SentenceTransformer  # it takes seconds to import

    texts = [row["text"] for row in tickets(40, 1)]
    wanted = SentenceTransformer(minilm, device="cpu").encode(texts, normalize_embeddings=True)
    embedders = [embedding.CachedEmbedder(minilm) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert all(
            np.allclose(found, wanted, atol=1e-5) for found in threads.map(lambda one: one.encode(texts), embedders)
        )
    assert len({id(embedder._model) for embedder in embedders}) == 1


@needs_promptsets
def test_most_suspects_of_banking77_are_the_swapped_labels(tmp_path, minilm):
    rows = [*map(json.loads, (PROMPTSETS / "banking77.jsonl").read_text().splitlines())][:1000]
    swapped = {*range(0, 1000, 20)}
    rows = [row | {"label": rows[n + 1]["label"]} if n in swapped else row for n, row in enumerate(rows)]
    run(tmp_path / "run", lambda task: "?", rows[:200], train=write_rows(tmp_path / "train.jsonl", rows[200:]))
    report = analyze(stored(tmp_path / "run"))
    listed = {int(found.case_id) - 1 + 200 * found.is_training_row for found in report.suspects + report.other_suspects}
    assert len(listed & swapped) >= max(0.7 * len(listed), 0.5 * len(swapped))
