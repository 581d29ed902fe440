import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.evals.fakes import texts
from tests.helpers import ROOT, app_process, free_port, user
from tests.models import SMOL, real_reply

PACKAGED = (
    "app.py",
    "handler_core",
    "evals",
    "playground",
    "requirements",
    "requirements.txt",
    "pyproject.toml",
    "README.md",
)


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]


def installed(source, folder):
    """An environment with the package from `source`, which borrows the dependencies of this one."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(folder / "bin/python", "-m", "pip", "install", "--no-deps", "--no-compile", "--ignore-installed", source)
    return {
        file.relative_to(packages): file.read_bytes()
        for file in packages.rglob("*")
        if file.is_file() and "dist-info" not in str(file)
    }


@pytest.mark.usefixtures("smol")  # which puts the model into the cache
def test_a_wheel_and_a_git_url_install_the_same_files_which_work_without_a_network(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test"],
    ):
        call("git", *step, cwd=source)
    call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    assert installed(next(tmp_path.glob("*.whl")), tmp_path / "wheel") == installed(
        f"git+{source.as_uri()}", tmp_path / "git"
    )
    shutil.rmtree(source)

    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_MODEL_ID": SMOL, "HANDLER_DTYPE": "float32"}
    with app_process(command=[tmp_path / "wheel/bin/handler-lab"], cwd=tmp_path, **no_hub) as app:
        answer = httpx.post(
            app.url + "v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 4}, timeout=60
        ).json()
        assert answer["choices"][0]["message"]["content"] == real_reply(SMOL, user("Hi"), 4)
        assert "Handler Lab" in httpx.get(app.url + "config").text
        assert "The Hub cannot be reached" in app.log() and "Retrying" not in app.log()
    evaluate = tmp_path / "git/bin/handler-eval"
    call(
        evaluate,
        "run",
        "example",
        "--limit",
        "2",
        "--set",
        "a:max_tokens=8",
        "--out",
        "run",
        cwd=tmp_path,
        env=os.environ | no_hub,
    )
    assert "Paris" in texts(tmp_path / "run")["capital-france", "a", 0]
    call(evaluate, "export", "run", "--to", "space", "--out", "space", cwd=tmp_path)
    assert "gradio" in Path(tmp_path, "space/requirements.txt").read_text()
