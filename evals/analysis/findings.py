"""What should make a reader doubt a result."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean

from evals.analysis.results import Results
from evals.analysis.serving import between_servers
from evals.analysis.statistics import ALPHA, paired
from evals.analysis.voting import tallies
from evals.scorers.labels import NO_CLASS
from evals.scorers.matching import words
from evals.types.cases import Case
from evals.types.records import TUNED, Overlap, RunSet
from handler_core.params import BASE
from handler_core.wording import Hint, list_names, with_hint

COLLAPSE, CUT_OFF, DRIFT, OVERFIT, UNASKED = "collapse", "cut_off", "drift", "overfit", "no_instruction"
_MIN_PROMPTS = 8
_NEARLY_ALL = 0.9
_MANY_CUT_OFF = 0.2
_FAR_DRIFT = 0.5  # nats a token


@dataclass(frozen=True)
class Finding:
    kind: str
    set: str | None  # None where it is about the whole run
    message: str  # with its remedy, in the reader's terms
    remedy: Hint | None = None
    faulty_sets: tuple[str, ...] = ()  # which the remedy is for, where that is not `set`


def finding(results: Results, kind: str, name: str | None, claim: str, remedy: Hint | None = None) -> Finding:
    return Finding(kind, name, with_hint(claim, remedy, results.wording), remedy)


def findings_of(results: Results, score: str | None = None) -> list[Finding]:
    score = results.of_rows(results.score_named(score))
    references = _references(results.cases.values())
    found = list(_of_run(results, score))
    for eval_set in results.manifest.sets:
        if lack := unasked(results, eval_set, score):
            if results.tuning and results.means(score).idxmax() == TUNED != eval_set.name:
                continue  # the search has found the prompt that it lacks
            found.append(lack)
        checks = {
            COLLAPSE: "" if lack else _collapse(results, eval_set.name, score, references),
            DRIFT: _drift(results, eval_set),
        }
        found += [Finding(kind, eval_set.name, message) for kind, message in checks.items() if message]
        found += filter(None, [_overfit(results, eval_set)])
        if message := _cut_off(results, eval_set):
            longest = max(output.new_tokens for output in results.by_set[eval_set.name])
            found.append(
                Finding(CUT_OFF, eval_set.name, message, Hint("Allow longer replies", "max_new_tokens", (2 * longest,)))
            )
    return found


def _references(cases: Iterable[Case]) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words(case.references[0])) for case in cases if case.references)


def _of_run(results: Results, score: str) -> Iterator[Finding]:
    for note in results.manifest.notes:
        if note.is_finding:
            yield finding(results, "budget" if note.kind == "budget" else "unused_column", None, note.text, note.hint)
    table = results.per_case(score).dropna(axis=1, how="all")
    if overlap := {id: how for id, how in results.manifest.train_overlap.items() if id in results.cases}:
        message = f"{_seen_before(Counter(overlap.values()), len(results.cases))} Their ids: {list_names(overlap)}."
        if len(others := table.drop(index=list(overlap)).mean().dropna()):
            best = (results.sign(score) * others).idxmax()
            message += f" Without them, {best} has the best {score}: {others[best]:.3f}."
        yield Finding("searched_rows" if {*overlap.values()} == {"searched"} else "train_overlap", None, message)
    means = table.mean()
    if len(means) > 1 and means.max() - means.min() < 1e-9:
        cause = {0: "The scorer may not fit the replies", 1: "The prompts may be too easy"}.get(
            means.max(), "The sets may differ in nothing that matters here"
        )
        yield Finding("same_score", None, f"Every set has the same {score}, {means.max():.3f}. {cause}.")
    yield from (Finding("server", name, message) for name, message in between_servers(results))
    if results.manifest.judge and not any(tally.corrected for tally in tallies(results)):
        advice = "Thirty blind votes against the first set, in the Eval tab, would show how far it can be trusted."
        yield Finding("judge_unchecked", None, f"The judge, {results.manifest.judge}, is unchecked. {advice}")


def _seen_before(counts: Mapping[Overlap, int], total: int) -> str:
    claims = []
    if trained := counts["exactly"] + counts["nearly"]:
        claims.append(
            f"{trained:,} of {total:,} test rows stand in the training data ({counts['exactly']:,} exactly, "
            f"{counts['nearly']:,} nearly), so the scores may reward memory. No verdict or threshold counts them."
        )
    if searched := counts["searched"]:
        claims.append(f"A search chose {TUNED} on {searched:,} of {total:,} test rows, so no score counts them.")
    return " ".join(claims)


def unasked(results: Results, eval_set: RunSet, score: str) -> Finding | None:
    """Most replies name no class, and nothing in the prompt says that one is wanted."""
    mapping = results.manifest.mapping
    outputs = [output for output in results.by_set[eval_set.name] if output.details.get(score)]
    if not (mapping.classes and results.scores[score].evidence == "class" and outputs) or eval_set.replies:
        return None
    without_class = sum(output.details[score][1] in (NO_CLASS, []) for output in outputs)
    prompt = results.as_sent(outputs[0].case_id, eval_set.name).transcript.casefold()
    if (
        2 * without_class <= len(outputs)
        or eval_set.examples
        or all(name.casefold() in prompt for name in mapping.classes)
    ):
        return None
    text = eval_set.template or mapping.template
    wanted = (
        "the classes that apply" if results.scores[score].aggregate == "several_classes" else "one of these classes"
    )
    template = f"{text}\n\nClassify the text above. Answer only with {wanted}: {{classes}}."
    hint = Hint("Ask for one", "template", (template,)) if text else Hint("Allow only classes", "constrain", (True,))
    claim = (
        f"The prompt of {eval_set.name} never asks for a class, and {without_class:,} of its {len(outputs):,} replies "
        "name none. Only a model that was trained on the bare text can know the task."
    )
    return finding(results, UNASKED, eval_set.name, claim, hint)


def _collapse(results: Results, name: str, score: str, references: Counter[tuple[str, ...]]) -> str:
    outputs = [output for output in results.by_set[name] if not output.error]
    if len(ids := {output.case_id for output in outputs}) < _MIN_PROMPTS:
        return ""
    if len(ids) < len(results.cases):
        references = _references(results.cases[id] for id in ids)
    majority = max(references.values()) / references.total() if references else 0.0
    replies = Counter(" ".join(output.text.split()).casefold().rstrip(".!") for output in outputs if output.has_reply)
    for text, count in replies.most_common(1):
        if count / len(outputs) >= max(_NEARLY_ALL, (1 + majority) / 2) and majority < 1:
            return f"{name} has collapsed: {count:,} of its {len(outputs):,} replies are {text[:60]!r}."
    evidence, references_repeat = results.scores[score].evidence, 3 * len(references) <= references.total()
    has_classes = evidence == "class" or (evidence == "match" and references_repeat)
    if has_classes and majority < 1 and (mean := results.per_case(score)[name].mean()) <= majority + 1e-9:
        return f"{name} scores {mean:.3f}, no better than the {majority:.3f} of always naming the majority class."
    return ""


def _cut_off(results: Results, eval_set: RunSet) -> str:
    endings = Counter(output.finish_reason for output in results.by_set[eval_set.name] if not output.error)
    count, total = endings["length"], endings.total()
    if not count or count / total < _MANY_CUT_OFF or eval_set.parameters.get("ignore_eos"):
        return ""
    if count == total:
        advice = "Raise max_new_tokens; if that does not help, check that it was trained with its end token."
        return f"{eval_set.name} never ends its turn: all {total:,} replies hit the limit. {advice}"
    return (
        f"{count:,} of the {total:,} replies of {eval_set.name} hit the limit and were cut off. Raise max_new_tokens."
    )


def _overfit(results: Results, eval_set: RunSet) -> Finding | None:
    """Its held-out loss has risen since the best checkpoint, and its training loss has not."""
    checkpoint = eval_set.checkpoint
    if not (checkpoint and checkpoint.step and (loss := results.score_by("likelihood"))):
        return None
    losses = results.per_case(loss)
    earlier = {
        other.name: other.checkpoint
        for other in results.manifest.sets
        if other.checkpoint and 0 < (other.checkpoint.step or 0) < checkpoint.step
    }
    if not len(means := losses[list(earlier)].mean().dropna()):
        return None
    best = means.idxmin()
    then, now = earlier[best].training_loss, checkpoint.training_loss
    both = losses[[eval_set.name, best]].dropna()
    rise = paired(both[eval_set.name], both[best], results.clusters[both.index])
    if then is None or now is None or now > then or rise.mean <= 0 or rise.p >= ALPHA:
        return None
    claim = (
        f"{eval_set.name} is overfitted: since {best}, the training loss fell from {then:.3f} to {now:.3f}, "
        f"while the held-out loss rose from {both[best].mean():.3f} to {both[eval_set.name].mean():.3f}."
    )
    return Finding(OVERFIT, eval_set.name, claim, Hint(f"Use {best}", "set", (best,)))


def _drift(results: Results, eval_set: RunSet) -> str:
    checkpoint, base = eval_set.checkpoint, results.set_named(BASE).checkpoint if BASE in results.set_names else None
    if not (checkpoint and checkpoint.general and base) or len(checkpoint.general) != len(base.general):
        return ""
    change = paired(checkpoint.general, base.general)
    has_forgotten = change.mean < 0 and change.p * len(results.set_names) < ALPHA
    if not has_forgotten and (checkpoint.drift or 0) < _FAR_DRIFT:
        return ""
    drift = "" if checkpoint.drift is None else f" by {checkpoint.drift:.2f} nats a token"
    return (
        f"{eval_set.name} has drifted from the base{drift}: on the general set it scores "
        f"{fmean(checkpoint.general):.3f}, and the base {fmean(base.general):.3f}."
    )
