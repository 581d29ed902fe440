"""The shapes and the file formats in which people have their data."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from evals.datasets import ReadOptions, read_cases
from evals.datasets.choices import INSTRUCTION
from evals.runs.plan import make_plan
from evals.scorers import sandbox
from evals.types.mapping import FieldMapping
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.settings import Limits, Settings
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.helpers import user

TREE = "Which is a tree?"
SHOWN = f"{TREE}\n\nA. tin\nB. elm\n\n{INSTRUCTION}"
ROWS = [{"question": "One, two?", "answer": "4"}, {"question": "No", "answer": "010"}]


def read(data, limits=None, answer_as=None, **options):
    return read_cases(data, ReadOptions(FieldMapping(answer_as=answer_as), **options), limits or Limits())


def essence(data, **options):
    return [(case.messages or case.prompt, case.references) for case in read(data, **options).cases]


def said(text):
    return [{"role": "assistant", "content": text}]


def saved(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["tin", "elm"], "answer": 1},
        {"choices": ["tin", "elm"], "gold": "b"},
        {"options": ["A) tin", "B) elm"], "correct": "(B)"},
        {"options": {"A": "tin", "B": "elm"}, "answer": "Elm"},
        {"options": "['tin', 'elm']", "label": "B. elm"},
        {"choices": {"text": ["tin", "elm"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"text": "tin", "label": "A"}, {"text": "elm", "label": "B"}], "answerKey": "B"},
        {
            "question": {"stem": TREE, "choices": [{"text": "tin", "label": "A"}, {"text": "elm", "label": "B"}]},
            "answerKey": "B",
        },
        {"A": "tin", "B": "elm", "C": "", "answer": "B"},
        {"Option A": "tin", "Option B": "elm", "Correct Answer": "Option B"},
        {"option1": "tin", "option2": "elm", "answer": "2"},
        {"mc1_targets": {"choices": ["tin", "elm"], "labels": [0, 1]}},
        {"target_scores": {"tin": 0, "elm": 1}},
        {"question": SHOWN, "choices": ["tin", "elm"], "answer": "B"},
    ],
    ids=str,
)
def test_multiple_choice(row):
    assert essence([{"question": TREE} | row]) == [(user(SHOWN), ["B"])]


def test_the_whole_file_settles_what_an_index_means_or_we_ask():
    def letters(*answers, choices=("x", "y", "z"), **options):
        rows = [{"question": "?", "choices": list(choices), "answer": each} for each in answers]
        return "".join(references[0] for _, references in essence(rows, **options))

    assert (letters(1, 2, 0), letters(1, 2, 3), letters(1, 2, 3, limit=1)) == ("BCA", "ABC", "A")
    assert (letters(1, 2, answer_as="index1"), letters(7, 1, choices="971")) == ("AB", "BC")
    with pytest.raises(RequestError, match="answer_as='index0' or answer_as='index1'"):
        letters(1, 2)
    with pytest.raises(RequestError, match="the option's text or an index from 0"):
        letters(0, 1, choices="102")
    with pytest.raises(RequestError, match="from 0, and others from 1"):
        letters(0, 3)
    with pytest.raises(RequestError, match="line 2: the answer: 'E' is none of the 3 options"):
        letters("A", "E")


@pytest.mark.parametrize(
    ("row", "prompt", "references"),
    [
        ({"instruction": "Put into Dutch.", "question": "Good night"}, user("Put into Dutch.\n\nGood night"), []),
        ({"question": "Who won?", "input": "Red beat Blue."}, user("Red beat Blue.\n\nWho won?"), []),
        ({"prompt": "Who?", "passage": "Red.", "answer": True}, user("Red.\n\nWho?"), ["true"]),
        ({"prompt": "Q: Who? A:", "question": "Who?"}, user("Q: Who? A:"), []),
        (
            {"instruction": "Add 5", "input": "5", "output": "10", "text": "Add 5 ### Response: 10"},
            user("Add 5\n\n5"),
            ["10"],
        ),
        ({"prompt": "Translate.", "input": "ate"}, user("ate\n\nTranslate."), []),
        ({"prompt": "Translate: ate", "input": "ate"}, user("Translate: ate"), []),
        (
            {"instruction": "Sum up", "text": "Sum up is a verb", "output": "No"},
            user("Sum up\n\nSum up is a verb"),
            ["No"],
        ),
        ({"question": "?", "answers": '["a", "b"]'}, user("?"), ["a", "b"]),
        ({"question": "?", "answers": str(["O'Neill", "b"])}, user("?"), ["O'Neill", "b"]),
        ({"question": "?", "answers": '{"text": ["a"], "answer_start": [1]}'}, user("?"), ["a"]),
        ({"turns": ["?"], "reference": ["a", "b"]}, user("?"), ["a", "b"]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, user("a") + said("b") + user("c"), ["d"]),
        ({"premise": "a", "hypothesis": "b", "label": "neutral"}, user("Premise: a\nHypothesis: b"), ["neutral"]),
        ({"text": "Fine", "label": 1, "label_text": "good"}, user("Fine"), ["good"]),
        ({"question": "Why?", "category": "life"}, user("Why?"), []),
        ({"prompt": "3+3=", "completion": " 7", "label": False}, "3+3=", []),
        ({"prompt": "3+3=", "completion": " 6", "label": "TRUE"}, "3+3=", [" 6"]),
        ({"prompt": user("3+3"), "completion": said("7"), "label": False}, user("3+3"), []),
        ({"messages": user("3+3") + said("7"), "label": False}, user("3+3"), []),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, user("a"), ["b"]),
        ({"prompt": "a", "chosen": user("a") + said("b"), "rejected": user("a") + said("c")}, user("a"), ["b"]),
        (
            {"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}},
            user("a"),
            ["b"],
        ),
        ({"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "x"}, "\n\nHuman: a\n\nAssistant:", [" b"]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "value": "a"}]}]}, user("a"), []),
        (
            {"text": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"},
            "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n",
            ["b"],
        ),
        ({"text": "<s>[INST] a [/INST] b </s>"}, "<s>[INST] a [/INST]", [" b"]),
        ({"text": "### Human: a### Assistant: b### Human: c"}, "### Human: a### Assistant:", [" b"]),
        ({"text": "User: a\nAssistant: b", "label": "rude"}, user("User: a\nAssistant: b"), ["rude"]),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_shapes(row, prompt, references):
    assert essence([row]) == [(prompt, references)]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("- {prompt: 'Q: Who?', question: 'Who?'}", "question is not sent"),
        ("- {question: 'Who?', text: 'Who? Red', answer: Red}", "text is not sent"),
        ("- {question: 'Who?', answer: '[\"a\", \"b\"]'}", "a list as text, which is one reference"),
        ("- {question: 'Who?', output: [a, b]}", "any item is right"),
        ("- {question: 'Who?', choices: [x, y, z], answer: [A, C]}", "Several options are right"),
    ],
)
def test_what_was_left_out_or_guessed_is_said(tmp_path, text, note):
    assert note in " ".join(map(str, read(saved(tmp_path, "a.yaml", text)).notes))


def test_a_conversation_keeps_its_tool_calls_and_results():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = [("human", "a"), ("function_call", json.dumps(call)), ("observation", "2"), ("gpt", "b")]
    (case,) = read(
        [{"conversations": [{"from": role, "value": text} for role, text in turns], "tools": '[{"name": "f"}]'}]
    ).cases
    assert case.messages[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "2"},
    ]
    assert (case.tools, case.references) == ([{"name": "f"}], ["b"])


def test_mbpp_shows_its_tests_and_runs_them():
    row = {
        "text": "Double it.",
        "code": "def f(x): return 2 * x",
        "test_list": ["assert f(2) == 4"],
        "test_setup_code": "",
    }
    (case,) = read([row]).cases
    assert case.question.endswith("assert f(2) == 4") and case.references == [row["code"]]
    assert [sandbox.passes_tests(f"```python\ndef f(x): return {body}\n```", case) for body in ("x + x", "x")] == [1, 0]


def test_what_became_what_is_said(tmp_path):
    file = saved(tmp_path, "quiz.csv", "Question,A,B,Answer,Topic\nWhich is a tree?,tin,elm,B,plants\n")
    done = cli("cases", file)
    assert json.loads(done.stdout)["messages"] == user(SHOWN)
    assert "Question → prompt; A, B → options; Answer → reference. Not used: Topic." in done.stderr
    assert "Scored by choice" in done.stderr
    assert "Topic → template" in cli("cases", file, "--template", "{topic}").stderr


def test_every_file_format_gives_the_same_cases(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Quiz")
    for cells in (["Our quiz"], [], ["Question", "Answer"], ["One, two?", 4.0], [], ["No", "010"]):
        sheet.append(cells)
    book.save(tmp_path / "a.XLSX")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b'question;answer\n"One, two?";4\nNo;010'))
    yaml = "- question: One, two?\n  answer: 4\n- question: No\n  answer: 010\n"
    saved(tmp_path, "a.yaml", yaml)
    saved(tmp_path, "pasted", yaml)
    saved(tmp_path, "a.json", json.dumps({"version": 1, "tags": ["x"], "data": ROWS}, indent=1))
    saved(tmp_path, "b.json", json.dumps({"examples": ROWS}))
    for file in tmp_path.iterdir():
        assert essence(file) == [(user("One, two?"), ["4"]), (user("No"), ["010"])], file.name
    assert (
        "not Sheet" in read(tmp_path / "a.XLSX").notes[0].text
        and "Not used: version, tags" in read(tmp_path / "a.json").notes[0].text
    )


def test_a_dataset_folder_with_its_split_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets", reason="needs the datasets extra")
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    )
    splits = {
        name: datasets.Dataset.from_dict({"text": [name], "label": [n]}, features)
        for n, name in enumerate(["train", "test"])
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "hub" / "data" / f"{name}-00000-of-00001.parquet")
    for source in (tmp_path / "saved", tmp_path / "hub"):
        assert essence(source) == [(user("test"), ["good"])] and essence(source, split="train") == [
            (user("train"), ["bad"])
        ]
        with pytest.raises(RequestError, match="splits train, test"):
            read(source, split="dev")
    assert essence(next((tmp_path / "hub/data").glob("test*"))) == [(user("test"), ["good"])]


def test_limits_hold_for_the_unpacked_size(tmp_path):
    rows = [{"question": "a" * 10_000}] * 300
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_rows(tmp_path / "plain", rows).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for cell in ["question", *(row["question"] for row in rows)]:
        book.active.append([cell])
    book.save(tmp_path / "a.xlsx")
    for file in tmp_path.glob("a.*"):
        assert file.stat().st_size < 100_000 and len(read(file).cases) == 300
        with pytest.raises(RequestError, match="HANDLER_MAX_UNPACKED_BYTES"):
            make_plan(Spec.from_web(str(file), {}), Settings(max_upload_bytes=1_000_000), from_web=True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "Which is a tree?,tin,elm,oak,B\nWhat is read?,a cup,text,a bee,B\n", "no header"),
        ("a.txt", "Which is a tree?\ttin\telm\tB\nWhich is a metal?\ttin\telm\tA\n", "no header"),
        ("a.csv", "question,answers\nWho?,['a' 'b']\n", "answers: should be a JSON list"),
        ("a.yaml", "- question: [a\n", "not valid YAML"),
        ("a.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows: train, test"),
        ("a.parquet", "question", "as Parquet"),
        ("a.xlsx", "question", "as an xlsx"),
        ("a.gz", "question", "Cannot unpack"),
        ("a.xls", "question", "Save it as"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(RequestError, match=cause):
        read(saved(tmp_path, name, text))


def test_a_stray_quote_costs_only_its_row(tmp_path):
    file = saved(tmp_path, "a.csv", 'question,answer\na,1\n"open,2\nb,3\n"c,\nd",4\n"Hi" he said,5\n')
    found = read(file, skip_bad_rows=True)
    assert [case.question for case in found.cases] == ["a", "b", "c,\nd"] and [each[:6] for each in found.faults] == [
        "line 3",
        "line 7",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", 'question,answer\n"One, two?",4\nNo,010'), ("a.jsonl", "\n".join(map(json.dumps, ROWS)))],
)
def test_a_markdown_fence_around_a_file_is_no_row(tmp_path, name, text):
    assert essence(saved(tmp_path, name, f"```{name[2:]}\n{text}\n```\n")) == essence(ROWS)


@pytest.mark.parametrize(
    "prompt", ["\x1b[32mGreen\x1b[0m", "\x1b[1mGrün\x1b[0m", "\x1b\x07\x08" * 9 + "é", "~{ab~} +AGE-"]
)
def test_valid_utf8_is_never_guessed_at(tmp_path, prompt):
    found = read(saved(tmp_path, "a.csv", f"prompt,answer\n{prompt},b\n"))
    assert found.cases[0].question == prompt and "was read as" not in str(found.notes)
