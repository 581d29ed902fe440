import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals.backends.local import LocalBackend
from evals.types.cases import Case, FollowUp
from handler_core.engine.types import Chunk, Finish
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.replies.parser import Parts, TagParser
from tests.core.test_text import scripted
from tests.evals.fakes import run_into
from tests.helpers import always_write, user
from tests.models import TEMPLATE, tiny_core, tiny_tokenizer

CALL = {"name": "f", "arguments": {"x": 1}}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"


def parsed(parser, chunks):
    parts = [parser.feed(chunk) for chunk in chunks]
    calls = [call["function"] for each in parts for call in each.calls]
    return Parts("".join(each.reasoning for each in parts), "".join(each.content for each in parts), calls)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        (" a <b> <think \n", False, Parts("", " a <b> <think \n")),
        ("<think>\nHm, a < b.\n</think>\n\nYes", False, Parts("Hm, a < b.", "Yes")),
        ("Hm</think>Yes", True, Parts("Hm", "Yes")),
        ("<think>Hm</thi", False, Parts("Hm</thi")),
        (f"Wait.\n{TAGGED}\n{TAGGED}\n", False, Parts("", "Wait.", [CALL, CALL])),
        (f"<think>{TAGGED}</think>", False, Parts(TAGGED)),
        ('<tool_call>{"name": ', False, Parts("", '<tool_call>{"name": ')),
    ],
)
@given(cuts=st.sets(st.integers(0, 150)))
def test_a_reply_parses_the_same_in_any_chunks(text, opened, expected, cuts):
    ends = [0, *sorted(cuts), 999]
    chunks = [Chunk(0, text[start:end]) for start, end in pairwise(ends)] + [Chunk(0, finish=Finish("stop"))]
    assert parsed(TagParser(in_reasoning=opened, has_tools=True), chunks) == expected


def test_a_response_template_is_followed_also_through_special_tokens():
    tokenizer = tiny_tokenizer(extra=["<|r|>", "<|/r|>", "<|c|>", "<|/c|>"])
    tokenizer.response_template = {
        "start_anchor": "[assistant]\n\n",
        "fields": {
            "thinking": {"open": "<|r|>", "close": "<|/r|>", "content": "text"},
            "tool_calls": {
                "open": "<|c|>",
                "close": "<|/c|>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close": "<|end|>", "content": "text"},
        },
    }
    core, chat = tiny_core(tokenizer=tokenizer), Chat(user("a"))
    for ending, expected in [
        (f"{json.dumps(CALL)}<|/c|><|end|>", Parts("Hm", "Wait", [CALL])),
        ('{"na', Parts("Hm", 'Wait{"na')),
    ]:
        chunks = scripted(core, core.vocabulary.encode(f"<|r|>Hm<|/r|>Wait<|c|>{ending}"), chat)
        assert parsed(core.parser(core.prepare(chat), []), chunks) == expected


def test_template_variables_reach_the_template_and_cannot_replace_it():
    core = tiny_core(tokenizer=tiny_tokenizer(TEMPLATE + "{{ '<think>' if enable_thinking }}"))

    def prepared(**variables):
        return core.prepare(Chat(user("a")), {"chat_template_kwargs": variables})

    assert [prepared(enable_thinking=each).starts_in_reasoning for each in (True, False)] == [True, False]
    assert "no use for 'think_hard'" in prepared(think_hard=True).warnings[0]
    with pytest.raises(RequestError, match="cannot set chat_template"):
        prepared(chat_template="{{ 1 }}")


def test_every_turn_of_an_eval_is_parsed_and_goes_back_without_its_reasoning(tmp_path):
    tokenizer = tiny_tokenizer(extra=["<|r|>", "<|/r|>"])
    fields = {
        "thinking": {"open": "<|r|>", "close": "<|/r|>", "content": "text"},
        "content": {"close": "<|end|>", "content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "[assistant]\n\n", "fields": fields}
    core, prompts = tiny_core(tokenizer=tokenizer), []
    always_write(core, "<|r|>Hm<|/r|>yes<|end|>", prompts)
    case = Case(id="1", messages=user("a"), references=["yes"], follow_ups=[FollowUp(content="b", references=["yes"])])
    (output,) = run_into(tmp_path, LocalBackend(core), [case], "a", scorers=["exact"]).outputs()
    assert (
        output.scores["exact"] == 1 and [(turn.reasoning, turn.answer) for turn in output.turns] == [("Hm", "yes")] * 2
    )
    assert "[assistant]\n\nyes<|end|>" in prompts[-1] and "Hm" not in prompts[-1]
