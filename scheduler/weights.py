"""Finds a model's files on this machine, and tells them from those of another model."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_SAMPLES, _SAMPLE_BYTES = 256, 1024  # of each file: to read all would take minutes


def model_files(model: str, download_dir: str | None, revision: str | None, is_dummy: bool) -> list[Path]:
    """Its config and its weights. Empty if the weights aren't in files here."""
    folder = Path(model)
    if not folder.exists():
        config = try_to_load_from_cache(model, "config.json", download_dir, revision)
        folder = Path(config).parent if isinstance(config, str) else folder
    files = [folder] if folder.is_file() else sorted(folder.glob("*"))
    own = [file for file in files if file.suffix in _WEIGHTS or file.name == "config.json"]
    return own if is_dummy or any(file.suffix in _WEIGHTS for file in own) else []


def samples(file: Path) -> Iterator[bytes]:
    size = file.stat().st_size
    yield size.to_bytes(8)
    with file.open("rb") as opened:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            opened.seek(offset)
            yield opened.read(_SAMPLE_BYTES)
