import pytest

from evals.cli.config import read_mapping
from evals.types.sets import combine, format_values, parse_values
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.params import resolve


def sets_of(sets, grid=(), common=None):
    return Spec.of({"data": [], "sets": sets, "grid": list(grid), "common": common}).all_sets


@pytest.mark.parametrize(
    ("spec", "name", "values"),
    [
        ("warm:temperature=0.7,top_k=20", "warm", {"temperature": 0.7, "top_k": 20}),
        ("plain", "plain", {}),
        ("t=1:temperature=1", "t=1", {"temperature": 1}),
        ("max_tokens=5", "max_tokens=5", {"max_new_tokens": 5}),
        ("a:system=Be brief, and kind: always,top_p=1", "a", {"top_p": 1, "system": "Be brief, and kind: always"}),
        (r'a:stop=["x,y=1", "\n"], regex=\d{1,3}\n', "a", {"stop": ["x,y=1", "\n"], "regex": r"\d{1,3}\n"}),
        ('a:prefill={"city":,top_k=2,shots=3', "a", {"top_k": 2, "shots": 3, "prefill": '{"city":'}),
        (r"template=Q: {a}, {b[0]}\nA:", r"template=Q: {a}, {b[0]}\nA:", {"template": "Q: {a}, {b[0]}\nA:"}),
        (r"a:stop=\n,adapter=7", "a", {"stop": ["\n"], "adapter": "7"}),
    ],
)
def test_a_set_as_it_is_typed(spec, name, values):
    (parsed,) = sets_of([spec])
    assert (parsed.name, parsed.values) == (name, values)
    assert parse_values(format_values(values)) == values


def test_a_grid_follows_the_named_sets():
    sets = sets_of(["base:top_k=1"], ["temperature=0,1", "adapter=a,base"], {"top_k": 5})
    assert [each.name for each in sets[:3]] == ["base", "temperature=0,adapter=a", "temperature=0,adapter=base"]
    assert [each.parameters["top_k"] for each in sets] == [1, 5, 5, 5, 5]


@pytest.mark.parametrize(
    ("sets", "grid", "cause"),
    [
        (["a:temprature=1"], [], "did you mean temperature"),
        (["a:temperature=0,7"], [], "temperature"),
        (["a:template=No field"], [], "names no field"),
        (["a:n=2"], [], "repeats"),
        (["a:choices=yes,no"], [], "write a list as JSON"),
        (["a", "a"], [], "two sets"),
        ([], ["top_k"], "name=value"),
        ([], [f"{name}={','.join(map(str, range(1, 40)))}" for name in ("top_k", "seed")], "limit"),
    ],
)
def test_a_bad_set_names_the_cause(sets, grid, cause):
    with pytest.raises(RequestError, match=cause):
        sets_of(sets, grid)


def test_a_sets_file(tmp_path):
    (tmp_path / "a.toml").write_text('\ufeff[terse]\r\nsystem = "Few words."\r\ntop_k = 3\r\n')
    (tmp_path / "a.json").write_text('{"terse": {"top_k": 3, "system": "Few words."}}')
    assert (
        sets_of(read_mapping(tmp_path / "a.toml"))
        == sets_of(read_mapping(tmp_path / "a.json"))
        == sets_of(["terse:top_k=3,system=Few words."])
    )


def test_a_sets_own_temperature_and_mode_win_over_what_is_common():
    common = {"do_sample": False, "mode": "raw"}
    plain, auto, warm = combine({"plain": {}, "auto": {"mode": "auto"}}, {"temperature": [0.5]}, common)
    assert [resolve(eval_set.parameters).temperature for eval_set in (plain, auto, warm)] == [0, 0, 0.5]
    assert (plain.mode, auto.mode) == ("raw", None)
