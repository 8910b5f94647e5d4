"""Names what a model's verdicts hold for: its weights, its template and the cases."""

from argparse import Namespace
from datetime import datetime
from pathlib import Path

from warmline.scheduler.weights import model_files, samples
from warmline.server.config import PlannerSettings
from warmline.server.engine.model import CheckedModel
from warmline.server.measuring.trial import fingerprint_of
from warmline.server.measuring.verdicts import path_of
from warmline.server.planner.plan import Limits
from warmline.server.turn import digest

_FLAGS = ("load_format", "quantization", "kv_cache_dtype", "hf_overrides")  # that make other weights of them


def verdicts_path(
    data_dir: Path, model: CheckedModel, args: Namespace, settings: PlannerSettings, adapter: str = ""
) -> Path | None:
    """None if the weights aren't in files on this machine. Nothing could then tell new ones from old.

    `adapter` is the hash of one.
    """
    files = model_files(args.model, args.download_dir, args.revision, args.load_format == "dummy")
    planner = model.planner(
        Limits(1 << 20, 1), PlannerSettings(notes=settings.notes), lambda: datetime(2026, 1, 1)
    )
    if planner is None or not files:
        return None
    parts = (sample for file in files for sample in samples(file))
    flags = [*(repr(getattr(args, flag)) for flag in _FLAGS), *filter(None, [adapter])]
    return path_of(data_dir, digest(*parts, *flags, model.renderer.source, fingerprint_of(planner)).hex())
