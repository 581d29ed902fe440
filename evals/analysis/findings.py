"""What should make a reader doubt a result."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from evals.analysis.server_differences import between_servers
from evals.analysis.voting import tallies
from evals.runs.stored import StoredRun
from evals.scorers.labels import NO_CLASS
from evals.scorers.matching import words
from evals.statistics.intervals import ALPHA, paired
from evals.types.cases import Case
from evals.types.notes import FindingKind, Note
from evals.types.records import TUNED, Overlap, RunSet
from handler_core.models.fingerprints import LIVE, LOCAL
from handler_core.params import BASE
from handler_core.wording import Hint, list_names

_MIN_PROMPTS = 8
_NEARLY_ALL = 0.9
_MANY_CUT_OFF = 0.2
_FAR_DRIFT = 0.5  # nats a token


def finding(kind: FindingKind, name: str | None, claim: str, remedy: Hint | None = None) -> Note:
    return Note(claim, remedy, kind, name)


def findings_of(run: StoredRun, score: str | None = None) -> list[Note]:
    score = run.of_rows(run.score_named(score))
    references = _references(run.cases.values())
    found = list(_of_run(run, score))
    for eval_set in run.sets:
        if lack := unasked(run, eval_set, score):
            if run.tuning and run.means(score).idxmax() == TUNED != eval_set.name:
                continue  # the search has found the prompt that it lacks
            found.append(lack)
        collapse = "" if lack else _collapse(run, eval_set.name, score, references)
        found += [finding("collapse", eval_set.name, collapse)] if collapse else []
        found += [finding("drift", eval_set.name, drift)] if (drift := _drift(run, eval_set)) else []
        found += filter(None, [_overfit(run, eval_set)])
        if message := _cut_off(run, eval_set):
            has_own_limit = "max_new_tokens" in (run.spec.sets.get(eval_set.name) or ())
            message += " The set states that limit itself, so change it there." * has_own_limit
            found.append(finding("cut_off", eval_set.name, message, longer_replies(run, [eval_set.name])))
    return found


def longer_replies(run: StoredRun, names: Iterable[str]) -> Hint:
    longest = max(output.new_tokens for name in names for output in run.by_set[name])
    return Hint("Allow longer replies", "common", ({"max_new_tokens": 2 * longest or 1024},))


def _references(cases: Iterable[Case]) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words(case.references[0])) for case in cases if case.references)


def _of_run(run: StoredRun, score: str) -> Iterator[Note]:
    yield from (note for note in run.manifest.notes if note.is_finding)
    table = run.per_case(score).dropna(axis=1, how="all")
    if overlap := {id: how for id, how in run.manifest.train_overlap.items() if id in run.cases}:
        message = f"{_seen_before(Counter(overlap.values()), len(run.cases))} Their ids: {list_names(overlap)}."
        if len(others := table.drop(index=list(overlap)).mean().dropna()):
            best = (run.sign(score) * others).idxmax()
            message += f" Without them, the best model is {best} ({score} {others[best]:.3f})."
        yield finding("searched_rows" if {*overlap.values()} == {"searched"} else "train_overlap", None, message)
    means = table.mean()
    if len(means) > 1 and means.max() - means.min() < 1e-9:
        cause = {0: "The scorer may not fit the replies", 1: "The prompts may be too easy"}.get(
            means.max(), "The sets may differ in nothing that matters here"
        )
        yield finding("same_score", None, f"Every set has the same score ({score} {means.max():.3f}). {cause}.")
    yield from (finding("server", name, message) for name, message in between_servers(run))
    if run.spec.judge and not any(tally.checks_judge for tally in tallies(run)):
        advice = "Thirty blind votes against the first set, in the Eval tab, would show how far it can be trusted."
        yield finding("judge_unchecked", None, f"The judge, {run.spec.judge}, is unchecked. {advice}")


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


def unasked(run: StoredRun, eval_set: RunSet, score: str) -> Note | None:
    """Most replies name no class, and nothing in the prompt says that one is wanted."""
    mapping = run.manifest.mapping
    outputs = [output for output in run.by_set[eval_set.name] if output.details.get(score)]
    if not (mapping.classes and run.scores[score].evidence == "class" and outputs and eval_set.uses_model):
        return None
    without_class = sum(output.details[score][1] in (NO_CLASS, []) for output in outputs)
    prompt = run.as_sent(outputs[0].case_id, eval_set.name).transcript.casefold()
    if (
        2 * without_class <= len(outputs)
        or eval_set.examples
        or eval_set.nearest
        or all(name.casefold() in prompt for name in mapping.classes)
    ):
        return None
    text = eval_set.template or mapping.template
    wanted = "the classes that apply" if run.scores[score].aggregate == "several_classes" else "one of these classes"
    template = f"{text}\n\nClassify the text above. Answer only with {wanted}: {{classes}}."
    hint = Hint("Ask for one", "template", (template,)) if text else Hint("Allow only classes", "constrain", (True,))
    claim = (
        f"The prompt of {eval_set.name} never asks for a class, and {without_class:,} of its {len(outputs):,} replies "
        "name none. Only a model that was trained on the bare text can know the task."
    )
    return finding("no_instruction", eval_set.name, claim, hint)


def _collapse(run: StoredRun, name: str, score: str, references: Counter[tuple[str, ...]]) -> str:
    outputs = [output for output in run.by_set[name] if not output.error]
    if len(ids := {output.case_id for output in outputs}) < _MIN_PROMPTS:
        return ""
    if len(ids) < len(run.cases):
        references = _references(run.cases[id] for id in ids)
    majority = max(references.values()) / references.total() if references else 0.0
    replies = Counter(" ".join(output.text.split()).casefold().rstrip(".!") for output in outputs if output.has_reply)
    for text, count in replies.most_common(1):
        if count / len(outputs) >= max(_NEARLY_ALL, (1 + majority) / 2) and majority < 1:
            return f"{name} has collapsed: {count:,} of its {len(outputs):,} replies are {text[:60]!r}."
    evidence, references_repeat = run.scores[score].evidence, 3 * len(references) <= references.total()
    has_classes = evidence == "class" or (evidence == "match" and references_repeat)
    if has_classes and majority < 1 and (mean := run.per_case(score)[name].mean()) <= majority + 1e-9:
        return f"{name} scores {mean:.3f}, no better than the {majority:.3f} of always naming the majority class."
    return ""


def _cut_off(run: StoredRun, eval_set: RunSet) -> str:
    endings = Counter(output.finish_reason for output in run.by_set[eval_set.name] if not output.error)
    count, total = endings["length"], endings.total()
    if not count or count / total < _MANY_CUT_OFF or eval_set.parameters.get("ignore_eos"):
        return ""
    is_fine_tuned = eval_set.info and (eval_set.adapter != BASE or eval_set.info.revision.startswith((LOCAL, LIVE)))
    if count == total and is_fine_tuned and eval_set.name != BASE:
        advice = "If more room does not help, check that it was trained with its end token."
        return f"{eval_set.name} never ends its turn: all {total:,} replies hit the limit. {advice}"
    return f"{count:,} of the {total:,} replies of {eval_set.name} hit the limit and were cut off."


def _overfit(run: StoredRun, eval_set: RunSet) -> Note | None:
    """Report a checkpoint whose held-out loss has risen since the best one, while its training loss has not."""
    checkpoint = eval_set.checkpoint
    if not (checkpoint and checkpoint.step and (loss := run.score_by("likelihood"))):
        return None
    losses = run.per_case(loss)
    earlier = {
        other.name: other.checkpoint
        for other in run.sets
        if other.checkpoint and 0 < (other.checkpoint.step or 0) < checkpoint.step
    }
    if not len(means := losses[list(earlier)].mean().dropna()):
        return None
    best = means.idxmin()
    then, now = earlier[best].training_loss, checkpoint.training_loss
    both = losses[[eval_set.name, best]].dropna()
    rise = paired(both[eval_set.name], both[best], run.clusters[both.index])
    if then is None or now is None or now > then or rise.mean <= 0 or rise.p >= ALPHA:
        return None
    claim = (
        f"{eval_set.name} is overfitted: since {best}, the training loss went from {then:.3f} to {now:.3f}, "
        f"while the held-out loss rose from {both[best].mean():.3f} to {both[eval_set.name].mean():.3f}."
    )
    return finding(
        "overfit", eval_set.name, claim, Hint(f"Use {best}", "set", (best,), command=("export", str(run.folder.path)))
    )


def _drift(run: StoredRun, eval_set: RunSet) -> str:
    checkpoint, base = eval_set.checkpoint, run.set_named(BASE).checkpoint if BASE in run.set_names else None
    if not (checkpoint and checkpoint.general and base) or len(checkpoint.general) != len(base.general):
        return ""
    change = paired(checkpoint.general, base.general)
    has_forgotten = change.mean < 0 and change.p * len(run.set_names) < ALPHA
    if not has_forgotten and (checkpoint.drift or 0) < _FAR_DRIFT:
        return ""
    drift = "" if checkpoint.drift is None else f" by {checkpoint.drift:.2f} nats a token"
    return (
        f"{eval_set.name} has drifted from the base{drift}: on the general set it scores "
        f"{fmean(checkpoint.general):.3f}, and the base {fmean(base.general):.3f}."
    )
