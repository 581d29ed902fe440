"""Every chat template that trl ships: what it renders is read back as the same message."""

import copy
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from evals.backends.local import LocalBackend
from evals.types.cases import Case
from handler_core.prompts import Chat
from handler_core.replies.parser import Parts
from tests.core.test_reply_parser import parsed
from tests.core.test_text import scripted
from tests.evals.fakes import run_into
from tests.helpers import always_write, user
from tests.models import tiny_core, tiny_model, tiny_tokenizer

trl = find_spec("trl") or pytest.skip("needs trl", allow_module_level=True)
TEMPLATES = {path.stem: path for path in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja"))}
MARK = re.compile(
    r"<[|\uff5c][^<>\s{}'\"]+>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_\w+>|</assistant>|\[/?[A-Z_]{4,}\]"
)
PROPERTIES = {"query": "string", "limit": "integer", "exact": "boolean", "tags": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in PROPERTIES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Finds", "parameters": PARAMETERS}}]
CALLS = [
    {
        "name": "search",
        "arguments": {"query": "Zürich, 8001 (old town)", "limit": 3, "exact": True, "tags": ["a", "b"]},
    },
    {"name": "search", "arguments": {"query": "12"}},
]
QUESTION = user("Where is it?")


@cache
def model():
    return tiny_model(vocab_size=400, max_position_embeddings=4096)


def core_for(name, **settings):
    """Its tokenizer has the template's marks as special tokens, as the real one has."""
    source = TEMPLATES[name].read_text() if name in TEMPLATES else name
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_tokens(sorted({*MARK.findall(source)}), special_tokens=True)
    return tiny_core(model=copy.deepcopy(model()), tokenizer=tokenizer, kernels=False, runner="solo", **settings)


# By their own text, these write a finished turn with reasoning otherwise than their generation prompt starts it.
WRITE_NO_TURN_AS_PROMPTED = ("deepseek", "gemma4", "laguna", "minicpmv4_7", "olmo3_think", "qwen3_5_nothink")
WRITE_CALLS = ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe")


def rendered(core, messages, **options):
    """By transformers alone. None where the template refuses."""
    tokenizer = core.vocabulary.tokenizer
    if "text" in tokenizer.chat_template and "image" in tokenizer.chat_template:
        in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        for form in (messages, in_parts):
            try:
                if "Where is it?" in (text := tokenizer.apply_chat_template(form, tokenize=False, **options)):
                    return text
            except Exception:
                continue
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        return None


def read_back(core, message, tools=(), **variables):
    """The parts of the rendered turn, written token by token. None where it does not follow the prompt."""
    options = {"tools": list(tools) or None, **variables}
    whole = rendered(core, [*QUESTION, {"role": "assistant", "content": ""} | message], **options)
    prompt = rendered(core, QUESTION, add_generation_prompt=True, **options)
    if not (whole and whole.startswith(prompt)):
        return None, whole
    chat, parameters = Chat(QUESTION, tools=list(tools)), {"chat_template_kwargs": variables}
    chunks = scripted(core, [*core.vocabulary.encode(whole[len(prompt) :]), 1], chat, **parameters)
    parts = parsed(core.parser(core.prepare(chat, parameters), chat.tools), chunks)
    return Parts(parts.reasoning.strip(), parts.content.strip(), parts.calls), whole


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_is_read_back_and_scored_as_the_template_renders_it(name):
    core = core_for(name)
    assert not core.info.warnings
    prose = "Yes, print(x) works.\nfoo(a=1) too"
    for variables in ({}, {"enable_thinking": True}):
        thinking = {"content": prose} | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Maybe 3.")
        parts, whole = read_back(core, thinking, **variables)
        is_opened = core.prepare(Chat(QUESTION), {"chat_template_kwargs": variables}).starts_in_reasoning
        if parts and ("Maybe 3." in whole or not is_opened):
            assert parts == Parts("Maybe 3." * ("Maybe 3." in whole), prose)
        else:
            assert name.startswith(WRITE_NO_TURN_AS_PROMPTED)

    for count in (1, 2):
        calls = [{"type": "function", "id": f"call1234{at}", "function": call} for at, call in enumerate(CALLS[:count])]
        parts, whole = read_back(core, {"tool_calls": calls}, TOOLS, enable_thinking=False)
        if parts and "old town" in whole:
            assert parts == Parts(
                calls=CALLS[: count if "12" in whole.partition("old town")[2].replace("call1234", "") else 1]
            )
        else:  # the template refuses or drops the calls, or writes them after another start than it prompts with
            assert "old town" not in (whole or "") or name.startswith(("deepseekv3", "gemma4", "lfm2_2_5"))
            assert count > 1 or name not in WRITE_CALLS

    whole = rendered(core, [*QUESTION, {"role": "assistant", "content": "Paris is big"}])
    before, _, after = whole.rpartition("Paris is big")
    assert core.vocabulary.decode(core.prepare(Chat(QUESTION, "Paris ")).prompt_ids) == f"{before}Paris "
    request = core.prepare_scoring(Chat(QUESTION), "Paris is big", {}, ends_turn=True)
    ids = core.vocabulary.encode(whole)
    assert request.prompt_ids == ids[: len(request.prompt_ids)]
    scored = core.vocabulary.decode(request.prompt_ids[request.score_from :])
    assert scored.lstrip().startswith("Paris is big") and (
        not after or request.prompt_ids[-1] in core.vocabulary.eos_ids
    )


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("qwen3", "tool_call tags"),
        ("qwen3_5_think", "Qwen XML"),
        ("nemotron_3_nano", "Qwen XML"),
        ("gemma4", "Gemma"),
        ("lfm2_2_5", "LFM"),
        ("glm4moe", "GLM"),
        ("gptoss", "Harmony"),
        ("llama3_1", "Llama"),
        ("mistral_large_4", "Mistral"),
        ("deepseekv3_v5", "DeepSeek"),
    ],
)
def test_calls_and_prose_reach_an_eval_in_any_family(tmp_path, name, calls):
    core, reference = core_for(name), '{"name": "search", "arguments": {"query": "12"}}'
    case = Case(
        id="1",
        messages=QUESTION,
        tools=TOOLS,
        references=[reference],
        parameters={"chat_template_kwargs": {"enable_thinking": False}},
    )
    variables = case.parameters["chat_template_kwargs"]
    template, chat = core.encoder().template, Chat(QUESTION, tools=TOOLS)
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": "call12345", "function": CALLS[1]}],
    }
    written = template.finished(chat, message, variables).removeprefix(template.render(chat, variables)[0])
    assert core.encoder().turn_format.calls.name == calls
    for folder, text, score in (("call", written, 1), ("prose", "Yes, print(x) works.", 0)):
        always_write(core, f"{text}</s>")
        (output,) = run_into(tmp_path / folder, LocalBackend(core), [case], "a").outputs()
        assert output.scores["tool_calls"] == score and output.turns[0].answer == ("" if score else text)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "mistral", "gemma4_v7", "glm4moe"])
def test_loss_is_transformers_own_over_the_rendered_text(tmp_path, name):
    core, case = core_for(name), Case(id="1", messages=QUESTION, references=["the red fox"])
    (output,) = run_into(tmp_path, LocalBackend(core), [case], "a", scorers=["loss"]).outputs()
    text = rendered(core, [*QUESTION, {"role": "assistant", "content": "the red fox"}]).rstrip()
    encoding = core.vocabulary.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    start = len(text.rpartition("the red fox")[0].rstrip(" "))  # a space before the answer is the model's to write
    labels = [
        id if end > start else -100
        for id, (_, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)
    ]
    expected = model()(torch.tensor([encoding["input_ids"]]), labels=torch.tensor([labels])).loss.item()
    assert output.scores["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "prefill", "ending", "is_thinking"),
    [
        ("qwen3", "<think>\nHm", "assistant\n<think>\nHm", True),
        ("qwen3_5_think", "<think>\nHm", "assistant\n<think>\nHm", True),
        ("qwen3_5_nothink", "<think>\nHm", "assistant\n<think>\nHm", True),
        ("qwen3_5_think", "Hm\n</think>\n\nIt", "assistant\n<think>\nHm\n</think>\n\nIt", False),
        ("gptoss", "<think>Hm", "assistant<|channel|>analysis<|message|>Hm", True),
        ("gptoss", "<think>Hm</think>It", "Hm<|end|><|start|>assistant<|channel|>final<|message|>It", False),
        ("gptoss", "<|channel|>final<|message|>It", "<|start|>assistant<|channel|>final<|message|>It", False),
    ],
)
def test_a_prefill_may_open_the_reasoning_itself(name, prefill, ending, is_thinking):
    core = core_for(name)
    request = core.prepare(Chat(QUESTION, prefill))
    assert core.vocabulary.decode(request.prompt_ids).endswith(ending) and request.starts_in_reasoning == is_thinking


def test_a_constrained_reply_starts_where_the_answer_does():
    core = core_for("qwen3_5_think")
    request = core.prepare(Chat(QUESTION), {"choices": ["a", "b"]})
    assert core.vocabulary.decode(request.prompt_ids).endswith("<think>\n\n</think>\n\n")


def test_a_stop_string_and_a_broken_call_lose_nothing_but_themselves():
    core, chat = core_for("gptoss"), Chat(QUESTION, tools=TOOLS)
    thought = "<|channel|>analysis<|message|>Maybe 3.<|end|><|start|>assistant"
    for text, stop, expected in [
        ("<|channel|>final<|message|>4 or 5 or 6", " or 6", Parts("Maybe 3.", "4 or 5")),
        (' to=functions.search<|channel|>commentary json<|message|>{"que', "zz", None),
    ]:
        chunks = scripted(core, core.vocabulary.encode(thought + text), chat, stop=stop)
        parts = parsed(core.parser(core.prepare(chat), TOOLS), chunks)
        assert parts == expected if expected else (parts.reasoning, parts.content[-5:]) == ("Maybe 3.", '{"que')


@pytest.mark.parametrize(("name", "warning"), [("gptoss", None), ("qwen3", None), ("phi4", "drops tool results")])
def test_a_tool_result_reaches_the_model(name, warning):
    core, call = core_for(name), {"type": "function", "function": CALLS[1]}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Found 99"},
    ]
    request = core.prepare(Chat(messages, tools=TOOLS))
    assert "Found 99" in core.vocabulary.decode(request.prompt_ids)
    assert any(warning in each for each in request.warnings) if warning else not request.warnings


def test_a_format_that_is_not_known_is_named():
    core = core_for(TEMPLATES["qwen3"].read_text().replace("think>", "ponder>").replace("tool_call>", "use>"))
    assert len(core.info.warnings) == 2 and len(core.prepare(Chat(QUESTION, tools=TOOLS)).warnings) == 2


@pytest.mark.parametrize(
    ("name", "values", "scorer", "is_reused"),
    [
        ("qwen3", "max_new_tokens=2", "exact", True),
        ("qwen3", "max_new_tokens=2,prefill=It", "exact", False),
        ("qwen3", "max_new_tokens=2", "loss", False),
        ("gptoss", "max_new_tokens=2", "exact", False),
        ("smollm2", "max_new_tokens=2,prefill=It", "loss", True),
    ],
)
def test_only_what_an_earlier_release_rendered_or_read_wrongly_is_done_again(tmp_path, name, values, scorer, is_reused):
    core, case, prompts = core_for(name), Case(id="1", messages=QUESTION, references=["Here"]), []
    earlier = LocalBackend(core)
    earlier.info = type(core.info)(**vars(core.info) | {"turn_formats": {}})
    run_into(tmp_path, earlier, [case], f"a:{values}", scorers=[scorer])
    core.on_finish.append(prompts.append)
    run_into(tmp_path, LocalBackend(core), [case], f"a:{values}", scorers=[scorer])
    assert bool(prompts) != is_reused
