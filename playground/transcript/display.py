"""A transcript as HTML: its text, its tokens, and what the model saw."""

import bisect
import json
import math
import re
from itertools import groupby

from rapidfuzz.distance import Prefix

from handler_core.core import Core
from handler_core.engine.types import Alternative, Token
from handler_core.prompts import NO_TEMPLATE
from playground.transcript.markdown import markdown_html
from playground.transcript.parts import editable_text, parts_of
from playground.transcript.tool_results import Round
from playground.transcript.turns import Step, Transcript, Turn
from playground.widgets import render

BANDS = {"under 10%": 0.1, "10 to 30%": 0.3, "30 to 60%": 0.6, "60 to 90%": 0.9, "over 90%": 1.1}
_SHOWN_PROMPT_TOKENS = 20_000


def history_html(core: Core, transcript: Transcript, *, formatted: bool) -> str:
    """All turns but the last, which a stream redraws alone."""
    return _turns_html(core, transcript, range(len(transcript.turns) - 1), "", formatted)


def last_turn_html(core: Core, transcript: Transcript, hint: str, *, formatted: bool) -> str:
    return _turns_html(core, transcript, range(len(transcript.turns))[-1:], hint, formatted)


def _turns_html(core: Core, transcript: Transcript, places: range, hint: str, formatted: bool) -> str:
    return render(
        "transcript.html",
        transcript=transcript,
        places=places,
        hint=hint,
        formatted=formatted,
        bands=BANDS,
        band=band,
        exp=math.exp,
        percent=percent,
        pieces=pieces,
        parts_of=lambda turn: parts_of(core, turn),
        editable_text=lambda turn: editable_text(core, turn),
        last_round=lambda: Round.last_of(core, transcript.turns),
        markdown_html=markdown_html,
        as_json=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
        split_at_difference=split_at_difference,
        visible=visible,
        is_healable=lambda step: is_healable(core, step),
    )


def token_runs(core: Core, ids: list[int]) -> list[tuple[str, bool]]:
    """A prompt's text in pieces, each with whether it is special tokens."""
    runs = groupby(ids[-_SHOWN_PROMPT_TOKENS:], key=core.vocabulary.special_ids.__contains__)
    return [(core.vocabulary.decode(list(run)), special) for special, run in runs]


def prompt_view_html(core: Core, step: Step | None) -> str:
    runs = token_runs(core, step.reply.request.prompt_ids) if step else []
    return render("prompt_view.html", step=step, runs=runs, context=core.info.context, warnings=model_warnings(core))


def model_warnings(core: Core) -> list[str]:
    vocabulary, end_of_turn = core.encoder().vocabulary, core.encoder().turn_format.end_of_turn
    if not core.encoder().has_template:
        return [NO_TEMPLATE, *core.info.warnings]
    if end_of_turn is None or end_of_turn in vocabulary.configured_eos:
        return core.info.warnings
    token = vocabulary.piece(end_of_turn)
    return [
        f"The chat template ends a turn with {token}, which the generation config does not list as an EOS. "
        "We stop there anyway, but `generate` and other servers will run on.",
        *core.info.warnings,
    ]


def is_healable(core: Core, step: Step) -> bool:
    request = step.reply.request
    typed = not (isinstance(step.prompt, list) or request.starts_reply or request.params.token_healing)
    return typed and core.vocabulary.ends_inside_token(request.prompt_ids)


def band(token: Token) -> int:
    return bisect.bisect(list(BANDS.values()), math.exp(token.logprob or 0))


def percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.001 or probability == 0 else f"{probability * 100:.1g}%"


def visible(token: Token | Alternative) -> str:
    return token.text.replace(" ", "\N{OPEN BOX}").replace("\n", "↵").replace("\t", "⇥") or "\N{DOTTED CIRCLE}"


def pieces(turn: Turn) -> list[tuple[bool, list[tuple[str, str]]]]:
    """The turn's text in sections, each of which is reasoning or not, and holds its typed and its new text."""
    text, typed = turn.text, len(turn.typed) if turn.steps else 0
    # A template may open the tag itself, so that the reply only closes it.
    thought = re.match(r"\s*<think>.*?(?:</think>\s*|\Z)|(?:(?!<think>).)*?</think>\s*", text, re.DOTALL)
    cut = thought.end() if thought and turn.role == "assistant" else 0
    return [
        (reasoning, [("typed", text[start : min(end, typed)]), ("new", text[max(start, typed) : end])])
        for reasoning, start, end in ((True, 0, cut), (False, cut, len(text)))
        if end > start
    ]


def split_at_difference(step: Step, variants: tuple[Step, ...]) -> tuple[str, str, str]:
    """A variant's text before, at and after the first word in which it differs from the first variant, or from any."""
    text = step.reply.text
    others = [variant.reply.text for variant in (variants[1:] if step is variants[0] else variants[:1])]
    at = min((Prefix.similarity(text, other) for other in others if other != text), default=len(text))
    if at == len(text):
        return text, "", ""
    start = at - len(re.match(r"\w{0,20}", text[:at][::-1])[0]) if text[at].isalnum() else at  # type: ignore[index]
    end = at + len(re.match(r"\s*(?:\w{1,20}|.?)", text[at:])[0])  # type: ignore[index]
    return text[:start], text[start:end], text[end:]
