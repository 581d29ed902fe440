import pytest

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from tests.helpers import reply, user
from tests.models import BOS, SMOL, TEMPLATE, random_ids, real_reply, reference_model, tiny_core, tiny_tokenizer

SYSTEM = [{"role": "system", "content": "Be brief."}]


def with_template(template):
    return tiny_core(tokenizer=tiny_tokenizer(template))


def rendered(core, prompt, **parameters):
    return core.vocabulary.decode(core.prepare(prompt, parameters).prompt_ids)


@pytest.mark.parametrize("prefill", ["Colours:\n", "It is ", " ", "", "<think>hm</think>Blue"])
def test_the_prefill_reaches_the_model_unchanged(prefill):
    """This template trims messages and drops their reasoning."""
    core = with_template(TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    chat = Chat([*user("Hi"), {"role": "assistant", "content": prefill}]).continued()
    assert rendered(core, chat) == f"<s>[user]\n\nHi<|end|>[assistant]\n\n{prefill}"


def test_header_and_prefill_are_encoded_as_one_text(smol):
    """Encoded apart, they give other ids than in training."""
    tokenizer = reference_model(SMOL)[1]
    header = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, tokenize=False)
    together = tokenizer.encode(header + "  x")
    assert (
        smol.prepare(Chat(user("Hi"), "  x")).prompt_ids
        == together
        != tokenizer.encode(header) + tokenizer.encode("  x")
    )


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi", Chat(user("Hi")), Chat(user("Hi"), "Well")])
@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE], ids=["one", "two"])
def test_exactly_one_bos(prompt, template):
    """Both the template and the tokenizer may add one."""
    ids = with_template(template).prepare(prompt).prompt_ids
    assert ids[0] == BOS and ids.count(BOS) == 1


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + TEMPLATE, "refuses"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "drops"),
    ],
    ids=["refuses", "drops"],
)
def test_a_system_turn_that_the_template_lacks_is_folded_in(template, fault):
    """The system prompt must reach the model, and the user must be told how."""
    core, chat = with_template(template), Chat(SYSTEM + user("Hi"))
    assert rendered(core, chat) == "<s>[user]\n\nBe brief.\n\nHi<|end|>[assistant]\n\n"
    assert f"{fault} a system turn" in core.prepare(chat).warnings[0]


def test_a_templates_own_refusal_is_readable():
    core = with_template("{% if messages | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}x")
    with pytest.raises(RequestError, match="Roles must alternate"):
        core.prepare(Chat(user("a") + user("b")))


def test_a_model_without_a_template_says_so(gpt2):
    """transformers raises a bare ValueError here."""
    with pytest.raises(RequestError, match="no chat template"):
        gpt2.prepare(Chat(user("Hi")))


def test_a_special_token_in_a_message_is_pointed_out(core):
    """Its text becomes the real control token."""
    assert "special token" in core.prepare(Chat(user("a<|end|>b"))).warnings[0]
    assert core.prepare(Chat(SYSTEM + user("a b"))).warnings == ()


def test_an_empty_prompt_starts_from_bos(smol):
    """A forward pass needs at least one token."""
    assert reply(smol, "", max_new_tokens=4).text == real_reply(SMOL, "<|im_start|>", 4)


def test_half_a_surrogate_pair_is_our_error(core):
    """JSON allows it, and the tokenizer raises TypeError."""
    with pytest.raises(RequestError, match="surrogate"):
        core.prepare("a\ud83d")


def test_the_context_clamps_a_reply_and_refuses_a_prompt(gpt2):
    """Past its context, a model fails or writes nonsense; a prompt must not be cut in silence."""
    clamped = reply(gpt2, [13] * 1023, max_new_tokens=5000)
    assert (len(clamped.ids), clamped.finish_reason) == (1, "length")
    assert "room for only 1" in clamped.request.warnings[0]
    with pytest.raises(RequestError, match="context of 1,024"):
        gpt2.prepare([13] * 1024)


def test_truncation_keeps_the_bos_and_the_end(core):
    ids = [BOS, *random_ids(30, 0)]
    assert core.prepare(ids, {"truncate": 10}).prompt_ids == [BOS, *ids[-9:]]


def test_max_length_counts_the_prompt(core):
    assert len(reply(core, random_ids(10, 0), max_length=300, ignore_eos=True).ids) == 290


def test_token_healing(smol):
    """A prompt that ends inside a token gets a poor continuation."""
    prompt = "The capital of France is "
    assert smol.vocabulary.ends_inside_token(smol.prepare(prompt).prompt_ids)
    assert not smol.vocabulary.ends_inside_token(smol.prepare(prompt.strip()).prompt_ids)
    assert not reply(smol, prompt, max_new_tokens=4).text.startswith("Paris")
    assert " " + reply(smol, prompt, max_new_tokens=4, token_healing=True).text == real_reply(SMOL, prompt.strip(), 4)


def test_fill_in_the_middle_needs_its_tokens(core):
    coder = tiny_core(tokenizer=tiny_tokenizer(extra=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]))
    a, b = coder.vocabulary.encode("a"), coder.vocabulary.encode("b")
    assert coder.prepare(coder.encoder().infill("a", "b")).prompt_ids == [BOS, 3, *a, 4, *b, 5]
    with pytest.raises(RequestError, match="fill-in-the-middle"):
        core.encoder().infill("a", "b")
