import os
import signal
from itertools import count

import pytest

from evals import evaluate
from evals.backends.cluster import RayBackend
from evals.backends.local import LocalBackend
from evals.execution import execute
from handler_core.core import Core
from handler_core.errors import LoadError, RequestError
from handler_core.settings import Settings
from tests.evals.fakes import context_of, plan_of, questions, texts
from tests.models import save_tiny

ray = pytest.importorskip("ray")


def test_two_workers_equal_one_process_also_when_one_is_killed(tiny_dir, tmp_path, request):
    request.addfinalizer(ray.shutdown)
    settings, cases = Settings(model=tiny_dir, dtype="float32", batch_size=4), questions(40)
    plan = plan_of(cases, grid=["temperature=0,1"], common={"max_new_tokens": 24}, repeats=2)

    def run_on(backend, name, **options):
        execute(plan, context_of(tmp_path / name, backend, **options))
        return texts(tmp_path / name)

    def pids():
        return ray.get([worker.__ray_call__.remote(lambda _: os.getpid()) for worker in cluster._workers])

    expected = run_on(LocalBackend(Core(settings)), "one")
    cluster = RayBackend("local", settings, workers=2)
    before, reports = pids(), count()
    assert len(set(before)) == 2 and run_on(cluster, "two") == expected

    def kill_one(progress):
        if next(reports) == 20:
            os.kill(before[0], signal.SIGKILL)

    assert run_on(cluster, "killed", on_progress=kill_one) == expected
    assert pids()[0] != before[0] and pids()[1] == before[1]
    with pytest.raises(RequestError, match="adapter"):
        cluster.check({"adapter": "none"})


def test_a_cluster_takes_the_models_in_turn(tiny_dir, tmp_path, request):
    request.addfinalizer(ray.shutdown)
    sets = {"one": {"model": tiny_dir}, "two": {"model": save_tiny(tmp_path, seed=1)}}
    local, spread = (
        evaluate(["a", "b"], sets, dtype="float32", common={"max_tokens": 8}, **options).outputs["text"].tolist()
        for options in ({}, {"ray": "local", "workers": 1})
    )
    assert spread == local and len(set(local)) == 4


def test_a_cluster_without_cpus_is_named_as_the_cause(tiny_dir, request):
    request.addfinalizer(ray.shutdown)
    ray.init("local", num_cpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")
    with pytest.raises(LoadError, match="has a CPU"):
        RayBackend("local", Settings(model=tiny_dir))
