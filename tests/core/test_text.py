"""Stopping and decoding."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from handler_core.engine.sequence import Recipient, Sequence
from handler_core.prompts import Chat
from tests.helpers import reply, user
from tests.models import END_OF_TURN, EOS, tiny_core, tiny_model


def scripted(core, ids, prompt="x", **parameters):
    """The chunks that a reply sends if the model writes these ids."""
    chunks = []
    request = core.prepare(prompt, {"max_new_tokens": len(ids)} | parameters)
    sequence = Sequence(request, 0, 0, core.vocabulary, Recipient(chunks.append))
    for id in ids:
        if not sequence.finished:
            sequence.append(id)
    return chunks


def joined(chunks):
    return "".join(chunk.text for chunk in chunks)


@pytest.fixture(scope="module")
def sentencepiece():
    pieces = ["<s>", "</s>", "<unk>", "▁", "r", "e", "d", "f", "o", "x", "▁r", "▁re", "▁red", "▁f", "▁fo", "▁fox"]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *(f"<0x{byte:02X}>" for byte in range(256))])}
    merges = [("▁", "r"), ("▁r", "e"), ("▁re", "d"), ("▁", "f"), ("▁f", "o"), ("▁fo", "x")]
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    template = "{{ messages[0].content }}"
    return tiny_core(
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    )


def test_a_stop_string_across_tokens_is_cut_and_never_sent(smol):
    """Only new text counts, and no part of the stop string may be streamed."""
    prompt = "Monday, Tuesday, Wednesday,"
    stopped = reply(smol, prompt, stop="day, Fri", max_new_tokens=8)
    assert (stopped.text, stopped.finish_reason) == (" Thurs", "stop")
    assert reply(smol, prompt, stop=", Thu", max_new_tokens=3).text == " Thursday, Friday"
    assert reply(smol, prompt, stop_strings="day, Fri", max_new_tokens=8).text == " Thursday, Fri"


@pytest.mark.parametrize(("text", "pieces"), [("red fox", ["", "red fox"]), ("red", ["red"])])
def test_held_text_is_released_once(smol, text, pieces):
    """Text that might have started a stop string must be neither lost nor sent twice."""
    assert [chunk.text for chunk in scripted(smol, smol.vocabulary.encode(text), stop="redwood")] == pieces


@given(st.text("ab 🦦é\n", min_size=1, max_size=30), st.lists(st.text("ab 🦦", min_size=1, max_size=4), max_size=3))
def test_the_stream_is_the_text_up_to_the_first_complete_stop(smol, text, stops):
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    chunks = scripted(smol, smol.vocabulary.encode(text), stop=stops)
    assert joined(chunks) == (text[: min(ends)[1]] if ends else text)
    assert chunks[-1].finish.reason == ("stop" if ends else "length")


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["smol", "core", "sentencepiece"])
def test_no_partial_character_is_sent_wherever_the_reply_is_cut(request, fixture):
    """Decoding token by token would give replacement characters."""
    core, text = request.getfixturevalue(fixture), " ok 🦦 鬱蒼鬱蒼🦦🦦 done"
    ids = core.vocabulary.encode(text if fixture != "sentencepiece" else text[1:])
    assert joined(scripted(core, ids)) == text
    for cut in range(1, len(ids)):
        head = joined(scripted(core, ids[:cut]))
        assert head + joined(scripted(core, ids[cut:], prompt=[*core.vocabulary.encode("x"), *ids[:cut]])) == text


def test_sentencepiece_keeps_the_space_after_a_prompt_but_not_before_a_reply(sentencepiece):
    """Decoded alone, a SentencePiece token loses its leading space."""
    fox = sentencepiece.vocabulary.encode("fox")
    assert joined(scripted(sentencepiece, fox, prompt="red")) == " fox"
    assert joined(scripted(sentencepiece, fox, prompt=Chat(user("red")))) == "fox"


def test_spaces_before_punctuation_stay(gpt2):
    """A tokenizer's clean-up would remove them."""
    assert joined(scripted(gpt2, gpt2.vocabulary.encode("x = a , b . c ?"))) == "x = a , b . c ?"


@pytest.mark.parametrize("end", [EOS, END_OF_TURN, 50, 51])
def test_every_end_token_stops_and_none_is_shown(end):
    """The tokenizer's EOS, the template's end of turn, and a list in the generation config."""
    model = tiny_model()
    model.generation_config.eos_token_id = [50, 51]
    ours = reply(tiny_core(model=model), "a", logit_bias={end: 100})
    assert (ours.text, ours.ids, ours.finish_reason) == ("", [end], "stop")


def test_an_end_token_at_the_limit_is_a_stop(core):
    assert scripted(core, [40, EOS])[-1].finish.reason == "stop"
    assert scripted(core, [40, EOS], ignore_eos=True)[-1].finish.reason == "length"


def test_an_empty_stop_string_is_ignored(core):
    """It would match after the first token."""
    assert len(reply(core, "a", stop=[""], max_new_tokens=5, ignore_eos=True).ids) == 5
