import tomllib

from tests.helpers import ROOT


def test_requirements_txt_is_the_packages_dependencies_and_the_test_tools():
    dependencies = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    listed = {line.partition("#")[0].strip() for line in (ROOT / "requirements.txt").read_text().splitlines()} - {""}
    assert dependencies <= listed
    assert {line.partition(">")[0] for line in listed - dependencies} == {"pytest", "hypothesis"}
