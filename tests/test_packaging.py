import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from handler_core.version import __version__
from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = {line.name: line for line in map(Requirement, PROJECT["project"]["dependencies"])}
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["gradio", "starlette", "prometheus_client", "pyarrow", "optuna", "math_verify"]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def listed_in(*files):
    lines = (line.partition("#")[0].strip() for file in files for line in (ROOT / file).read_text().splitlines())
    return {line.name: line for line in map(Requirement, filter(None, lines))}


def without_extras(*arguments):
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *arguments], cwd=ROOT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_requirements_txt_is_the_whole_product_and_the_test_tools():
    whole = DEPENDENCIES | listed_in(*PROJECT["tool"]["setuptools"]["dynamic"]["optional-dependencies"]["all"]["file"])
    listed = listed_in("requirements.txt")
    assert listed.keys() - whole.keys() == {"pytest", "hypothesis"}
    assert all({*line.specifier} <= {*listed[name].specifier} for name, line in whole.items())


def test_the_lowest_pins_are_the_lower_bounds():
    pins = listed_in("tests/lowest-pins.txt")
    for name in ("transformers", "peft", "accelerate", "llguidance"):
        assert f"=={str(DEPENDENCIES[name].specifier).removeprefix('>=')}.0" == str(pins[name].specifier)


@pytest.mark.slow
def test_without_its_extras_an_eval_runs_and_the_rest_says_what_to_install(tmp_path, tiny_dir):
    assert without_extras("evals", "--version") == without_extras("app", "--version")
    assert without_extras("app", "--version") == (0, f"Handler Lab {__version__}\n")
    run = ["--model", tiny_dir, "--limit", "8", "--common", "max_new_tokens=2", "--out", tmp_path / "run"]
    assert without_extras("evals", "run", "example", *run)[0] == 0
    (tmp_path / "rows.parquet").write_bytes(b"PAR1")
    commands = {
        "app": ["app"],
        "parquet": ["evals", "cases", tmp_path / "rows.parquet"],
        "math": ["evals", "run", "example", "--scorer", "math", *run],
        "search": ["evals", "tune", "example", "--space", "top_k=1:5", *run],
    }
    for extra, command in commands.items():
        status, said = without_extras(*command)
        assert status and f'[{extra}]"' in said and "Traceback" not in said
