import json
import re
from collections import Counter

import jsonschema
import pytest
from scipy import stats

from handler_core.errors import LimitError, RequestError
from handler_core.prompts import Chat
from tests.helpers import Stepped, reply, user
from tests.models import tiny_core

SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 0, "maximum": 99}, "colour": {"enum": ["red", "blå"]}},
    "required": ["size", "colour"],
    "additionalProperties": False,
}


def samples(core, n=12, seed=0, **parameters):
    return core.generate([core.prepare("a", {"temperature": 1, "n": n, "seed": seed} | parameters)])


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["auto", "solo"])
def test_even_a_random_model_follows_each_constraint(runner):
    core, pattern, choices = tiny_core(runner=runner), r"[1-8]x[12] \([0-9],[0-9]\)\n", ["a.b", 'say "hi"', "鬱", "a"]
    assert all(
        re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in samples(core, regex=pattern)
    )
    assert {each.text for each in samples(core, n=64, choices=choices, temperature=5)} == set(choices)
    for each in samples(core, json_schema=SCHEMA):
        jsonschema.validate(json.loads(each.text), SCHEMA)


@pytest.mark.parametrize(
    "parameters",
    [
        {"regex": "(unclosed"},
        {"json_schema": {"type": "nonsense"}},
        {"json_schema": {"$ref": "http://127.0.0.1:9/schema.json"}},
        {"json_schema": "{not json"},
        {"regex": "a", "choices": ["b"]},
    ],
    ids=str,
)
def test_a_bad_grammar_is_refused_by_name(core, parameters):
    with pytest.raises(RequestError) as caught:
        core.prepare("a", parameters)
    assert caught.value.field in parameters


@pytest.mark.parametrize("runner", ["auto", "solo"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_avoid_goes_through_every_reply_once(runner, temperature):
    """The last token is forced, so the choice must be undone further back."""
    core, seen = tiny_core(runner=runner), []
    parameters = {"regex": r"[ab][12];\n", "temperature": temperature, "seed": 1}
    for _ in range(4):
        seen.append(reply(core, "a", avoid=seen, **parameters).text)
    assert sorted(seen) == ["a1;\n", "a2;\n", "b1;\n", "b2;\n"]
    with pytest.raises(RequestError, match="avoid"):
        reply(core, "a", avoid=seen, **parameters)


def test_avoid_keeps_the_odds_of_the_other_replies(core):
    def counts(first, **parameters):
        runs = (samples(core, 64, first + 64 * n, regex="[1-3][1-2]", **parameters) for n in range(15))
        return Counter(each.text for run in runs for each in run)

    free = counts(0)
    avoided = [text for text, _ in free.most_common(2)]
    steered = counts(10**6, avoid=avoided)
    others = sorted(free.keys() - set(avoided))
    assert sorted(steered) == others
    assert stats.chi2_contingency([[free[text] for text in others], [steered[text] for text in others]]).pvalue > 0.001


def test_nothing_of_an_avoided_reply_is_streamed(smol):
    chat = Chat(user("What is the capital of France?"))
    usual = reply(smol, chat, max_new_tokens=16).text
    other = reply(smol, chat, max_new_tokens=16, avoid=[usual])
    assert other.text != usual
    assert smol.vocabulary.decode(other.ids).removesuffix("<|im_end|>") == other.text


@pytest.mark.parametrize("start", ['{"city": "S', '{"city":"Zü', '{\n  "city', '{"city": "Oslo"}', ""])
def test_a_constraint_goes_on_from_its_prefix(smol, start):
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 9}},
        "required": ["city"],
        "additionalProperties": False,
    }
    chat = Chat(user("Name a city, as JSON."), start)
    assert [*json.loads(start + reply(smol, chat, json_schema=schema, constraint_prefix=start).text)] == ["city"]
    with pytest.raises(RequestError, match="does not fit"):
        reply(smol, chat, json_schema=schema, constraint_prefix="Sure! " + start)


def test_a_constraint_holds_around_broken_characters(core):
    assert reply(core, "a", choices=["ab\ufffd"]).text == "ab\ufffd"
    half = core.vocabulary.encode("a鬱")[:-1]
    assert re.fullmatch("[a-zé]{3}", reply(core, half, regex="[a-zé]{3}").text)
    assert reply(core, half, regex="a鬱b", constraint_prefix="a").text == "鬱b"


def chained(count, link):
    links = {f"{n}": link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {f"{count}": {"type": "null"}}}


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": chained(3000, lambda target: target)},
        {"json_schema": chained(1500, lambda target: {"allOf": [target]})},
        {"json_schema": {"items": {"pattern": "x" + "(a|)" * 20_000}}},
        {"regex": "((a{1000}){1000}){1000}"},
        {"regex": "x|y(ab{500}){500}"},
        {"regex": "a?" * 40_000},
    ],
)
def test_a_costly_constraint_is_refused_before_the_engine_sees_it(core, constraint):
    with pytest.raises(LimitError):
        core.prepare("a", constraint)
    assert reply(core, "a", json_schema=chained(30, lambda target: target)).text == "null"


def test_a_long_forced_text_is_worked_out_once_and_written_in_short_steps(core):
    request = core.prepare("a", {"choices": ["ab" * 20_000], "max_new_tokens": 200})
    constraint = core.engine.grammars.start(request.grammar)
    reference, calls = constraint.matcher.deep_copy(), []

    class Counted:
        def __getattr__(self, name, matcher=constraint.matcher):
            calls.append(name)
            return getattr(matcher, name)

    constraint.matcher = Counted()
    for _ in range(20):
        allowed = [id for id, bias in enumerate(reference.compute_logit_bias()) if bias]
        assert (~constraint.forbidden()).nonzero().flatten().tolist() == allowed
        constraint.advance(allowed[0])
        reference.consume_token(allowed[0])
    assert not [name for name in calls if name.startswith("compute")]

    stepped = Stepped(core, "a", choices=["ab" * 20_000], max_new_tokens=200)
    core.engine.step()
    core.engine.step()
    assert 2 < len(stepped.ids) <= 33
