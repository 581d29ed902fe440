"""A scripted model with confidences, and a way to apply a run of it."""

import zlib

from evals.apply import Application, apply_to_file, choose
from evals.execution import execute
from evals.runs.rerun import plan_in_folder
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.outputs import Generated
from evals.types.spec import Spec
from tests.evals.fakes import Scripted, context_of, written

CLASSES = ("billing", "shipping", "defect")


def text_of(task):
    return task.prompt if isinstance(task.prompt, str) else task.prompt.messages[-1]["content"]


def class_of(text):
    return CLASSES[zlib.crc32(text.encode()) % 3]


def tickets(numbers):
    return [{"text": f"ticket {number}", "label": class_of(f"ticket {number}")} for number in numbers]


class Model(Scripted):
    """`write` gives a text, or a whole result. By default it names the ticket's class amid chatter."""

    def __init__(self, write=lambda task: f"Sure! This is about {class_of(text_of(task))}.", **info):
        super().__init__(write, **{"defaults": {"do_sample": False}} | info)

    def generate(self, tasks, stop):
        for task in tasks:
            self.asked.append(task)
            reply = self.write(task)
            yield task, reply if isinstance(reply, Generated) else written(reply, finish_reason="stop", confidence=0.5)


def evaluated(folder, model, data, *sets, **options):
    spec = Spec.of({"data": data, "sets": [*sets] or ["a"]} | options)
    execute(plan_in_folder(spec, RunFolder(folder)), context_of(folder, model))
    getattr(model, "asked", []).clear()
    return StoredRun(RunFolder(folder))


def applied(run, model, source, out, name=None, accuracy=None, fallback=None, **options):
    """Apply a run, and return all that it said."""
    spec, choice = Spec.of(options), choose(run, name or run.set_names[0], accuracy, fallback)
    notes = [*choice.notes]
    with Application(choice, spec, spec.settings(), notes.append) as application:
        summary = apply_to_file(application, source, out, context_of(run.folder.path, model))
    return "\n".join(map(str, notes + summary))
