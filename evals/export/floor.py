"""An Inference Endpoints folder for the set `no_llm`."""

import json
from pathlib import Path

from evals.export.card import write_file
from evals.export.contents import ExportSpec
from evals.export.folders import copy_code, example_request, index_libraries, write_index, write_requirements
from evals.types.notes import Note


def write_floor(spec: ExportSpec, folder: Path) -> list[Note]:
    copy_code(folder, "handler_core")
    write_requirements(folder, ["pydantic>=2.11", "pydantic-settings>=2.8", *index_libraries(spec)])
    profile = {name: spec.profile[name] for name in ("string_input", "recipe", "abstain_below") if name in spec.profile}
    (folder / "profile.json").write_text(json.dumps(profile, indent=2) + "\n", encoding="utf-8")
    write_file(folder / "handler.py", "floor-handler.py.jinja", spec)
    write_file(folder / "README.md", "endpoint.md.jinja", spec, **example_request(spec), is_floor=True)
    return [*write_index(spec, folder), Note("Its README.md shows how to upload it, and a request.")]
