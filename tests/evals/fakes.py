import json

from evals.analysis import analyze
from evals.backends import LoadedBackend
from evals.context import EvalContext
from evals.execution import execute
from evals.reports import as_dict, html
from evals.runs import rescoring
from evals.runs.plan import make_plan
from evals.runs.rerun import plan_in_folder
from evals.scorers import Sample
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.outputs import Generated, Output, Turn
from evals.types.records import Origin, RunSet
from evals.types.spec import Spec
from handler_core.models.info import ModelInfo
from handler_core.wording import as_key


def written(text, **fields):
    return Generated(turns=[Turn.parse(text)], **fields)


def scored_by(scoring, output, case, eval_set=None):
    return scoring.at_once([Sample(output, case, eval_set or RunSet(name="a"))], None)[0]


def output_of(*texts, finish_reason="stop", in_reasoning=False):
    turns = [Turn.parse(text, in_reasoning=in_reasoning) for text in texts]
    return Output(case_id="1", set="a", repeat=0, seed=0, key="k", turns=turns, finish_reason=finish_reason)


class Scripted:
    """A backend whose text is a function of the task, and which remembers what it was asked."""

    origin = Origin()

    def __init__(self, write=lambda task: str(task.parameters["seed"]), **info):
        self.info = ModelInfo(**{"model": "scripted", "template": "t", "defaults": {"do_sample": True}} | info)
        self.write = write
        self.asked = []

    def check(self, parameters):
        pass

    def generate(self, tasks, stop):
        for task in tasks:
            if stop.is_set():
                return
            self.asked.append(task)
            yield task, written(self.write(task), finish_reason="stop", new_tokens=10)


def questions(count, reference="yes"):
    return [
        Case(id=str(n), messages=[{"role": "user", "content": f"q{n}"}], references=[reference]) for n in range(count)
    ]


def plan_of(cases, *sets, scorers=(), folder=None, **options):
    """The cases go in as the rows of a stored run, which read back as they are."""
    rows = [case.as_json() | {"columns": case.columns} for case in cases]
    spec = Spec.of({"data": rows, "sets": list(sets), "scorers": list(scorers)} | options)
    return plan_in_folder(spec, RunFolder(folder)) if folder else make_plan(spec, spec.settings())


def notes_of(run, wording=as_key):
    return as_dict(analyze(run), wording)["notes"]


def report_of(run):
    return as_dict(analyze(run))


def page_of(run):
    return html.page(analyze(run), run, as_key)


def shipped(run, score=None):
    return as_dict(analyze(run, score))["recommended"]


def context_of(path, backend, **options):
    return EvalContext(LoadedBackend(backend), RunFolder(path), **options)


def run_into(path, backend, cases, *sets, keep_other_sets=False, **options):
    execute(plan_of(cases, *sets, folder=path, **options), context_of(path, backend), keep_other_sets=keep_other_sets)
    return RunFolder(path)


def rescore(folder, scorers):
    rescoring.rescore(Spec(data=[], scorers=scorers), context_of(folder.path, Scripted()))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(folder):
    return {(each.case_id, each.set, each.repeat): each.text for each in RunFolder(folder).outputs()}
