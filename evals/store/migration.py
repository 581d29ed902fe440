"""Reads the manifests of earlier formats. Their other files need no change, and reading writes nothing."""

from typing import Any

from evals.types.sets import EvalSet


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(manifest) if manifest["format_version"] == 1 else manifest


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """It had one model, and its cases hold the template and the system prompt already."""
    model, origin = old["model"], old.get("origin", {})
    dtype, _, quantization = model.get("dtype", "").partition("+")
    model = model | {"dtype": dtype, "quantization": quantization}
    was_automatic = any(note.startswith("Scored by") for note in old.get("notes", ()))
    # It kept only a scorer's name. Without its pattern `regex` means something else, so it is marked as incomplete.
    scorers = [f"{name}:" if name == "regex" else name for name in old.get("scorers", ())]
    spec = {
        "data": None,
        "sets": {each["name"]: EvalSet.model_validate(each).values for each in old["sets"]},
        "repeats": old.get("repeats", 1),
        "seed": old.get("seed", 0),
        "scorers": [] if was_automatic else scorers[:-1] or scorers,
    }
    return old | {"spec": spec, "sets": [each | {"info": model, "origin": origin} for each in old["sets"]]}
