"""A GGUF with the recipe in its chat template. llama.cpp makes it, and the run's rows choose its type."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from evals.backends.dialects import LlamaCppApi
from evals.backends.llama_cpp import CONVERTER, QUANTIZER, SERVER, call, command_of, find_program
from evals.export.card import edit_json, write_file
from evals.export.carried import IN_THE_FOLDER, CarriedRecipe
from evals.export.chat_templates import ONE_MESSAGE, evaluated_text
from evals.export.contents import ExportSpec
from evals.export.ladder import Ladder
from evals.export.model import llama_flags, notes_on, save_model
from evals.export.weights import settings_of
from evals.store.folder import StorageError
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.params import Params, constraints_in
from handler_core.wording import Hint, list_names

if TYPE_CHECKING:
    from handler_core.encoder import PromptEncoder

LADDER = ("Q8_0", "Q5_K_M", "Q4_K_M")
_FLOATS = ("BF16", "F16", "F32")
# Those of llama-quantize that need no importance matrix.
_QUANTIZED = (
    *(*LADDER, "Q6_K", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K"),
)
_BYTES_PER_WEIGHT = 2.5  # of the files that stand beside the merged or the 16-bit one
_AS_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "stop")


@dataclass(frozen=True)
class Built:
    file: Path
    encoder: "PromptEncoder"
    bos: str  # the text that the file's tokenizer puts before a prompt
    measured: str  # the table and its conclusion, as Markdown
    notes: list[Note]


def is_installed(llama_cpp: str | None) -> bool:
    return all(find_program(name, llama_cpp) for name in (CONVERTER, QUANTIZER, SERVER))


def write_gguf(spec: ExportSpec, folder: Path) -> list[Note]:
    built = build(spec, folder, lambda name: True)
    changed = [name for name in Params.model_validate(spec.parameters).changed() if name not in IN_THE_FOLDER]
    sendable = [name for name in changed if name in (*LlamaCppApi.names, "choices", "json_schema")]
    untaken = [name for name in changed if name not in (*sendable, "eos_token_id")]
    duties = CarriedRecipe(spec).duties([name for name in sendable if name not in _AS_FLAGS])
    fields = LlamaCppApi.constraint_fields({name: spec.parameters[name] for name in constraints_in(spec.parameters)})
    write_file(
        folder / "README.md",
        "gguf.md.jinja",
        spec,
        built=built,
        flags=llama_flags(spec),
        duties=duties,
        untaken=untaken,
        spellings={SERVER: fields} if fields else {},
    )
    lost = [Note(f"{SERVER} has no way to take {list_names(untaken)}, so the table is without.")] if untaken else []
    return [*built.notes, *lost, *notes_on(duties), Note(f"Its README.md has the command for {SERVER}.")]


def build(spec: ExportSpec, folder: Path, may_send: Callable[[str], bool]) -> Built:
    """Leave one GGUF in the folder. `may_send` says which parameters its server will take."""
    options, carried = spec.gguf, CarriedRecipe(spec)
    wanted = options.quant and options.quant.upper()
    if wanted and wanted not in (*_FLOATS, *_QUANTIZED):
        raise RequestError(f"choose from {', '.join((*_FLOATS, *_QUANTIZED))}", "quant")
    types = [] if wanted in _FLOATS else [wanted] if wanted else [*LADDER]
    converter, _ = (command_of(name, options.llama_cpp) for name in (CONVERTER, SERVER))
    quantizer = command_of(QUANTIZER, options.llama_cpp) if types else []
    ladder = Ladder(spec, max(1, len(types)), may_send)
    call([*converter, "--help"], CONVERTER)  # it may lack a package
    widest = _check_room(spec, folder)
    widest = wanted if wanted in _FLOATS else widest

    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        merged = Path(scratch, "model")
        files = {type: Path(scratch, f"model-{type}.gguf") for type in (widest, *types)}
        options.say("Merging the weights")
        encoder, _, notes = save_model(carried, merged)
        start = encoder.vocabulary.tokenizer.decode(encoder.vocabulary.start_ids)
        bos = (
            start if evaluated_text(encoder, carried.prompt_for(ONE_MESSAGE), spec.parameters).startswith(start) else ""
        )
        edit_json(merged / "tokenizer_config.json", lambda config: config | {"add_bos_token": bool(bos)})
        options.say(f"Converting them to {widest}")
        call([*converter, merged, "--outfile", files[widest], "--outtype", widest.lower()], CONVERTER)
        shutil.rmtree(merged)
        kept = ladder.measure(files[widest], widest)
        for type in types:
            options.say(f"Quantizing them to {type}")
            call([*quantizer, files[widest], files[type], type], QUANTIZER)
            rung = ladder.measure(files[type], type)
            kept = rung if wanted or (ladder.holds(rung) and rung.size < kept.size) else kept
            for rejected in files.keys() - {widest, kept.type}:
                files[rejected].unlink(missing_ok=True)
        file = files[kept.type].rename(folder / files[kept.type].name)

    notes += [Note(ladder.table(kept), kind="table"), Note(ladder.conclusion(kept), kind="conclusion")]
    if (loss := -kept.difference.mean) > options.margin and kept.difference.high < 0:
        hint = Hint("Find the cause", "model", (str(file),), command=("verify", str(spec.run and spec.run.folder.path)))
        notes.append(Note(f"{file.name} scores {loss:.3f} less than the evaluated set.", hint, "regression"))
    return Built(file, encoder, bos, f"{ladder.table(kept)}\n\n{ladder.conclusion(kept)}", notes)


def _check_room(spec: ExportSpec, folder: Path) -> str:
    """Refuse a disk that is too full. Return the 16-bit type that holds the stored weights best."""
    from handler_core.models.loading import stored_dtype, weight_files  # it imports torch, which takes seconds

    settings = settings_of(spec)
    base = settings.base or settings.model, settings.base_revision or settings.revision
    dtype = stored_dtype(*base)
    stored = sum(file.stat().st_size for file in weight_files(*base)) or spec.model.weight_bytes
    stored *= 1 if spec.quantization or not spec.model.quantization else 4  # a base that is stored quantized grows
    needed, free = stored + stored / dtype.itemsize * _BYTES_PER_WEIGHT, shutil.disk_usage(folder).free
    if needed > free:
        raise StorageError(
            f"The export needs {needed / 1e9:.1f} GB while it works, and {folder} has {free / 1e9:.1f} GB."
        )
    return "BF16" if "bfloat16" in str(dtype) else "F16"
