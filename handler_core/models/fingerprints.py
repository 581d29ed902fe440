"""Digests that tell whether the weights in a folder are still the same."""

import hashlib
from pathlib import Path

LOCAL = "local-"  # starts the revision of a model in a folder
LIVE = "live-"  # and that of one that was only in memory


def model_fingerprint(folder: Path) -> str:
    """Changes whenever one of the model's files is rewritten. Reading gigabytes of weights would take too long."""
    files = _files(folder, "*.safetensors", "*.bin", "*config.json", "tokenizer*", "*.jinja")
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return LOCAL + hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]


def adapter_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _files(folder, "adapter_*", "chat_template*", "tokenizer_config*"):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})
