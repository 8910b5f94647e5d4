"""What the measuring has found, and the file that keeps it."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

from pydantic import BaseModel, ConfigDict, computed_field

from warmline.server.config import Placement
from warmline.server.planner.rewrites import Rewrite, Rewrites

# The most answers that a rewrite may lose, less those that it wins, as a share of the cases.
GROUP_MARGIN, TOTAL_MARGIN = 1 / 8, 1 / 32

logger = logging.getLogger("vllm.warmline")


class Counts(BaseModel):
    """Cases that were each answered with a rewrite and without."""

    model_config = ConfigDict(frozen=True)

    cases: int
    right_without: int
    right_with: int


class Score(Counts):
    """Those of one group."""

    group: str

    @property
    def holds(self) -> bool:
        return self.right_without - self.right_with <= GROUP_MARGIN * self.cases


class Verdict(Counts):
    """Whether a rewrite is on, and the answers that decided it."""

    on: bool
    reason: str
    placement: Placement | None
    groups: tuple[Score, ...]


def judged(scores: Iterable[Score], placement: Placement | None = None, reason: str = "") -> Verdict:
    """With a `reason` it is off, whatever the scores."""
    groups = tuple(scores)
    cases, without, right = (sum(getattr(one, key) for one in groups) for key in Counts.model_fields)
    if failed := next((one for one in groups if not one.holds), None):
        reason = f"{failed.group}: {failed.right_with} of {failed.cases}, against {failed.right_without}"
    elif not reason and 2 * without < max(cases, 1):
        reason = "the model fails most of the cases with the plain prompt"
    elif not reason and without - right > TOTAL_MARGIN * cases:
        reason = f"all groups: {right} of {cases}, against {without}"
    counts = dict(zip(Counts.model_fields, (cases, without, right), strict=True))
    return Verdict(**counts, on=not reason, reason=reason, placement=placement, groups=groups)


class Verdicts(BaseModel):
    """The verdicts on one model so far, as the overview shows them and the data folder keeps them."""

    model: str = ""
    verdicts: dict[Rewrite, Verdict] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def measured(self) -> bool:
        return len(self.verdicts) == len(Rewrite)

    @property
    def rewrites(self) -> Rewrites:
        on = {rewrite: verdict for rewrite, verdict in self.verdicts.items() if verdict.on}
        return Rewrites(frozenset(on), next(filter(None, (one.placement for one in on.values())), None))


def path_of(data_dir: Path, fingerprint: str) -> Path:
    return data_dir / "verdicts" / f"{fingerprint}.json"


def load(path: Path) -> Verdicts | None:
    """None if it is missing or damaged. The model is then measured again."""
    with suppress(OSError, ValueError):
        return Verdicts.model_validate_json(path.read_text(encoding="utf-8-sig"))
    return None


def latest(data_dir: Path, model: str) -> Verdicts | None:
    """By the model's name alone, for commands that know none of the server's flags."""
    files = sorted(path_of(data_dir, "").parent.glob("*.json"), key=os.path.getmtime, reverse=True)
    return next((one for one in map(load, files) if one and one.model == model), None)


def save(path: Path, verdicts: Verdicts) -> None:
    """Replicas may share the folder, so the file appears whole. A failure costs only a later measuring."""
    written = path.with_suffix(f".{token_hex(4)}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        written.write_text(verdicts.model_dump_json(indent=1))
        written.replace(path)
    except OSError as error:
        logger.warning("The verdicts were not saved: %s", error)
        with suppress(OSError):
            written.unlink()
