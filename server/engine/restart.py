"""Starts the server again without what made the self-test's warm run differ from its cold one."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from enum import StrEnum
from typing import NoReturn

_VARIABLE = "WARMLINE_TURNED_OFF"

logger = logging.getLogger("vllm.warmline")


class Suspect(StrEnum):
    """What can be turned off."""

    SPECULATION = "speculation"
    FINE_HITS = "hits within a block"
    TIERS = "the tiers"


def turned_off() -> dict[Suspect, str]:
    """By earlier starts of this process, each with what the self-test found."""
    lines = (line.partition(": ") for line in os.environ.get(_VARIABLE, "").splitlines())
    return {Suspect(name): finding for name, _, finding in lines}


def suspect_of(check: str, args: Namespace) -> Suspect | None:
    """The likeliest cause that is still on. Other nodes would not start again with this one."""
    is_on = {
        Suspect.TIERS: check == "tiers",
        Suspect.SPECULATION: check == "answers" and args.warmline_speculates,
        Suspect.FINE_HITS: check == "answers" and args.prefix_match_unit,
    }
    if args.nnodes > 1 or args.data_parallel_address:
        return None
    return next((one for one, on in is_on.items() if on and one not in turned_off()), None)


def restart(suspect: Suspect, finding: str, environment: Mapping[str, str]) -> NoReturn:
    """`environment` is the one that this process began with. Its engine must have ended."""
    logger.warning("The self-test found that %s. Starting again without %s.", finding, suspect)
    lines = "\n".join(f"{one}: {found}" for one, found in (turned_off() | {suspect: finding}).items())
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**environment, _VARIABLE: lines})
