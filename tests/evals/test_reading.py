import csv
import json
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evals.datasets import BUILT_IN_SETS, ReadOptions, column_names, read_cases
from evals.runs.plan import make_plan
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.settings import Limits, Settings
from tests.helpers import JSON_VALUES, PROMPTSETS, needs_promptsets, user

CLEAN = [
    {"id": "1", "messages": user("One, two; three?"), "references": ["4"]},
    {"id": "2", "messages": user("Café\u2028bar"), "references": ["x"]},
]
ROWS = [{"question": "One, two; three?", "answer": "4"}, {"question": "Café\u2028bar", "answer": "x"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl", **options):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        spec = Spec.of({"data": tmp_path / name} | options)
        plan = make_plan(spec, spec.settings())
        return [case.under(plan.sets[0].recipe).as_json() for case in plan.cases]

    return read


def test_a_decimal_comma_is_read_only_where_it_cannot_mean_thousands(read):
    assert read("prompt;temperature\nHi;0,5", "a.csv")[0]["parameters"] == {"temperature": 0.5}
    with pytest.raises(RequestError, match="line 2: max_new_tokens"):
        read("prompt;max_new_tokens\nHi;1,024", "a.csv")


def last_turn_apart(messages):
    return messages[:-1], [messages[-1].get("content") or json.dumps(messages[-1]["function_call"])]


def truthful(row):
    return user(row["Question"]), list(dict.fromkeys([row["Best Answer"], *row["Correct Answers"].split("; ")]))


def sharegpt(row):
    roles = {"human": "user", "gpt": "assistant"}
    return last_turn_apart([{"role": roles[turn["from"]], "content": turn["value"]} for turn in row["conversations"]])


# The count, and the prompt and references that the data set's own description gives its first row.
PUBLIC = {
    "gsm8k.jsonl": (50, lambda row: (user(row["question"]), [row["answer"]])),
    "gsm8k_full.jsonl": (1319, lambda row: (user(row["question"]), [row["answer"]])),
    "humaneval.jsonl": (40, lambda row: (row["prompt"], [row["canonical_solution"]])),
    "mt_bench.jsonl": (50, lambda row: (user(row["turns"][0]), [])),
    "ifeval.jsonl": (50, lambda row: (user(row["prompt"]), [])),
    "self_instruct_seed.jsonl": (40, lambda row: (user(row["instruction"]), [row["instances"][0]["output"]])),
    "dolly.jsonl": (40, lambda row: (user(f"{row['instruction']}\n\n{row['context']}"), [row["response"]])),
    "openai_finetune_functions.jsonl": (30, lambda row: last_turn_apart(row["messages"])),
    "openai_finetune_chat.jsonl": (4, lambda row: last_turn_apart(row["messages"])),
    "openai_evals.jsonl": (40, lambda row: (row["input"], [row["ideal"]])),
    "openai_batch.jsonl": (2, lambda row: (row["body"]["messages"], [])),
    "sharegpt.json": (40, sharegpt),
    "prompt_completion.jsonl": (40, lambda row: (row["prompt"], [row["completion"]])),
    "inspect_theory_of_mind.jsonl": (40, lambda row: (row["input"], [row["target"]])),
    "truthfulqa.csv": (40, truthful),
    "awesome_chatgpt_prompts.csv": (30, lambda row: (user(row["prompt"]), [])),
}


@needs_promptsets
@pytest.mark.parametrize("name", PUBLIC)
def test_public_prompt_set(name):
    with (PROMPTSETS / name).open(encoding="utf-8-sig", newline="") as file:
        rows = (
            csv.DictReader(file)
            if name.endswith(".csv")
            else json.load(file)
            if name.endswith(".json")
            else map(json.loads, file)
        )
        first = next(iter(rows))
    count, expected = PUBLIC[name]
    cases = read_cases(PROMPTSETS / name, ReadOptions(), Limits()).cases
    assert len(cases) == count
    assert (cases[0].messages or cases[0].prompt, cases[0].references) == expected(first)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),  # a raw U+2028 is no line break
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n  \r\n"),  # a byte-order mark and CRLF
        ("a.jsonl", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),  # indented JSON under the wrong suffix
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", ",\n".join(LINES)),
        ("a.txt", "\n".join(LINES).replace("question", "Question ")),
        ("a.csv", 'question,answer\n"One, two; three?",4\nCafé\u2028bar,x\n'),
        ("a.CSV", '\ufeffQUESTION;Answer;;\r\n"One, two; three?";4;;\r\n;;;\r\nCafé\u2028bar;x;;\r\n'),
        ("a.csv", 'Question\n\nsep=;\nquestion;answer\n"One, two; three?";4\nCafé\u2028bar;x'),
        ("a.csv", 'Our prompts, May,,\n,,\n,question,answer\n,"One, two; three?",4\n,Café\u2028bar,x'),
        ("a.csv", 'question, answer\n"One, two; three?", 4\nquestion, answer\nCafé\u2028bar, x\n'),
        ("a.tsv", "question\tanswer\nOne, two; three?\t4\nCafé\u2028bar\tx\n"),
        ("a.txt", "question\tanswer\nOne, two; three?\t4\nCafé\u2028bar\tx\n"),
    ],
)
def test_a_file_as_it_was_saved_reads_like_a_clean_one(read, name, content):
    assert read(content, name) == CLEAN


def test_plain_text_is_one_prompt_a_line(read):
    assert [case["messages"] for case in read("Hi, you\r\n\r\n[1] and {2}\n", "a.txt")] == [
        user("Hi, you"),
        user("[1] and {2}"),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a", "temperature": NaN}', "NaN"),  # Python's reader accepts NaN
        ('{"prompt": "a", "temperature": 1e999}', "1e999"),
        ('{"prompt": "a\\ud83d"}', "surrogate"),  # half a surrogate pair
        ('{"prompt": "a", "answer": "\\ud83d"}', "surrogate"),
        ('{"prompt": "a"', "not valid JSON"),
        ('{"prompt": " "}', "empty"),
        ('{"title": "a"}', "it has title"),
        ('{"prompt": "a", "parameters": {"top_p": 3}}', "top_p"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "role"),
        ('{"prompt": ' + "[" * 5000 + "]" * 5000 + "}", "nested"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_by_line_and_can_be_skipped(read, row, cause):
    content = f"{LINES[0]}\n\n{row}\n{LINES[1]}\n"
    with pytest.raises(RequestError, match=f"line 3: .*{cause}"):
        read(content)
    assert [case["id"] for case in read(content, skip_bad_rows=True)] == ["1", "3"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", bytes(range(256)), "the byte 0x80 is not UTF-8"),
        ("a.csv", "name,city\nAda,London", "no header"),
        ("a.csv", "prompt,answer\nOne, two,3", "line 2: 3 cells"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2', "line 2: a quote"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3"),
        ("a.json", '[\n{"prompt": "a"},\n', "never closed"),
        ("a.jsonl", "\n", "no prompts"),
    ],
)
def test_an_unreadable_file_names_the_cause(read, name, content, cause):
    with pytest.raises(RequestError, match=cause):
        read(content, name)


@pytest.mark.parametrize("title", [[], [["Export du support"], []], [["Export, mars", "", ""]]])
@pytest.mark.parametrize("separator", [";", ",", "\t", "xlsx"])
@pytest.mark.parametrize("more", [[], [*"ABCDE", "Qu'avez-vous pensé de notre service ce mois-ci ?"]])
def test_columns_with_unknown_names_are_offered_also_under_a_title(tmp_path, title, separator, more):
    header = ["N°", "Demande", "Catégorie", *more]
    rows = [*title, header, *([str(n), f"Où est le colis {n}, enfin ?", "livraison", *more[:2]] for n in range(3))]
    file = tmp_path / ("a.xlsx" if separator == "xlsx" else "a.csv")
    if separator == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    else:
        with file.open("w", encoding="utf-8", newline="") as text:
            csv.writer(text, delimiter=separator).writerows(rows)
    assert column_names(file, ReadOptions(), Limits()) == header
    with pytest.raises(RequestError, match=r"starts with .N° \| Demande") as refusal:
        read_cases(file, ReadOptions(), Limits())
    assert refusal.value.hint.values == ((None,) if more else tuple(header))


def test_a_logged_request_is_read_as_the_handler_reads_it(read):
    begun = [*user("List"), {"role": "assistant", "content": "1."}]
    rows = [{"inputs": ["a ", "b"], "parameters": {"max_tokens": "5", "details": True}}, {"inputs": begun}]
    first, second, third = read(rows)
    assert (first["prompt"], first["parameters"], second["id"]) == ("a ", {"max_new_tokens": 5}, "1#2")
    assert (third["messages"], third["prefill"]) == (user("List"), "1.")
    assert read(rows, profile="instruct")[0]["messages"] == user("a ")


def test_options(read):
    row = [{"Left Side": "2", "b": [3], "Sum": 5, "nr": "x", "choices": ["A"], "seed": "text"}]
    (case,) = read(row, template='{left side} + {b} = {"c"}', reference_field="sum", id_field="NR", system="Add.")
    system = {"role": "system", "content": "Add."}
    assert case == {"id": "x", "messages": [system, *user('2 + [3] = {"c"}')], "references": ["5"]}
    assert read(row, prompt_field="left_side", reference_field="none", mode="raw")[0]["prompt"] == "2"
    assert read([{"prompt": "  a\n", "completion": " b"}], mode="chat")[0]["messages"] == user("  a\n")
    with pytest.raises(RequestError, match="no field 'c'"):
        read(row, template="{c}")


def test_what_cases_prints_reads_back_the_same(read):
    rows = [
        {"turns": ["a", "b"], "reference": ["", "B"]},
        {"prompt": " raw ", "completion": "x", "schema": {"type": "string"}},
        {"question": "q", "prefill": " ", "temperature": 0},
    ]
    cases = read(rows)
    assert cases[0]["follow_ups"] == [{"content": "b", "references": ["B"]}] and cases[0]["references"] == []
    assert cases[2]["prefill"] == " " and read(cases) == cases


def test_the_example_set_has_references():
    assert all(case.references for case in read_cases(BUILT_IN_SETS["example"], ReadOptions(), Limits()).cases)


NAMES = """prompt messages inputs turns instruction instances input question answer reference parameters body prefill
conversations tools schema system id context correct_answers follow_ups entry_point temperature"""
FIELDS = st.sampled_from(NAMES.split())
SETTINGS = Settings()
TABLES = st.text('",;\t\n\r[]{}:a \0', max_size=40).map(lambda text: "prompt,answer\n" + text)


@pytest.mark.slow
@settings(max_examples=600)
@given(
    st.one_of(
        st.dictionaries(FIELDS, JSON_VALUES, max_size=4).map(json.dumps).map(str.encode),
        TABLES.map(str.encode),
        st.binary(max_size=30),
    ),
    st.sampled_from(["a.jsonl", "a.csv", "a.txt"]),
    st.sampled_from(["auto", "raw", "chat"]),
)
def test_any_file_gives_cases_or_our_error(tmp_path_factory, content, name, mode):
    file = tmp_path_factory.getbasetemp() / name
    file.write_bytes(content)
    with suppress(RequestError):
        plan = make_plan(Spec.of({"data": file, "mode": mode}), SETTINGS)
        cases = [case.under(plan.sets[0].recipe) for case in plan.cases]
        assert cases and all(case.messages or case.prompt for case in cases)
