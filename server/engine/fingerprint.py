"""Names what a model's verdicts hold for: its weights, its template and the cases."""

from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from warmline.server.config import PlannerSettings
from warmline.server.engine.model import CheckedModel
from warmline.server.measuring.trial import fingerprint_of
from warmline.server.measuring.verdicts import path_of
from warmline.server.planner.plan import Limits
from warmline.server.turn import digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
_FLAGS = ("load_format", "quantization", "kv_cache_dtype", "hf_overrides")  # that make other weights of them
_SAMPLES, _SAMPLE_BYTES = 256, 1024  # of each file: to read all would take minutes


def verdicts_path(
    data_dir: Path, model: CheckedModel, args: Namespace, settings: PlannerSettings
) -> Path | None:
    """None if the weights aren't in files on this machine. Nothing could then tell new ones from old."""
    folder = Path(args.model)
    if not folder.exists():
        config = try_to_load_from_cache(args.model, "config.json", args.download_dir, args.revision)
        folder = Path(config).parent if isinstance(config, str) else folder
    files = [folder] if folder.is_file() else sorted(folder.glob("*"))
    weights = [file for file in files if file.suffix in _WEIGHTS]
    planner = model.planner(
        Limits(1 << 20, 1), PlannerSettings(notes=settings.notes), lambda: datetime(2026, 1, 1)
    )
    if planner is None or not (weights or args.load_format == "dummy"):
        return None
    samples = (
        sample for file in files if file in weights or file.name == "config.json" for sample in _samples(file)
    )
    flags = (repr(getattr(args, flag)) for flag in _FLAGS)
    return path_of(data_dir, digest(*samples, *flags, model.renderer.source, fingerprint_of(planner)).hex())


def _samples(file: Path) -> Iterator[bytes]:
    size = file.stat().st_size
    yield size.to_bytes(8)
    with file.open("rb") as opened:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            opened.seek(offset)
            yield opened.read(_SAMPLE_BYTES)
