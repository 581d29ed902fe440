import json

from evals.cases import Case
from evals.runs.folder import RunFolder
from evals.runs.plan import Plan
from evals.runs.records import Generated, Origin
from evals.runs.runner import EvalContext, run
from evals.scorers import Scoring
from evals.sets import parse_set
from handler_core.model_info import ModelInfo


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
            yield task, Generated(text=self.write(task), finish_reason="stop", new_tokens=10)


def questions(count, reference="yes"):
    return [
        Case(id=str(n), messages=[{"role": "user", "content": f"q{n}"}], references=[reference]) for n in range(count)
    ]


def run_into(path, backend, cases, *specs, scorers=(), keep_other_sets=False, **options):
    plan = Plan("test", cases, [parse_set(spec) for spec in specs], **options)
    context = EvalContext(backend, RunFolder(path), Scoring.choose(scorers, cases, own_code=True))
    run(plan, context, keep_other_sets=keep_other_sets)
    return context.folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(folder):
    return {(each.case_id, each.set, each.repeat): each.text for each in RunFolder(folder).outputs()}
