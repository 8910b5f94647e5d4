"""Turns recordings into the simulator's traces, as stock vLLM and as the planner would render them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from warmline.benchmarks.inputs import Recorded, read_recording
from warmline.benchmarks.planning import Planned, block_hashes, planned
from warmline.benchmarks.traces import BLOCK, MAX_PAUSE_S, Trace, TraceTurn, Traffic
from warmline.server.config import data_folder, load_config
from warmline.server.measuring.verdicts import Verdicts, latest
from warmline.server.rendering.template import Template

_PAUSE_S = 2.0  # between lines that have no time
_OUTPUT = 100  # tokens, if no reply's length is known


def traffic_of(files: Sequence[Path], model: str, config_path: Path | None) -> Traffic:
    """A file's lines that name no conversation are one. Raises ValueError or OSError."""
    config = load_config(config_path)
    read = [(file, one) for file in files for one in read_recording(file) if "count_tokens" not in one.path]
    if not read:
        raise ValueError(f"{files[0]}: no request in it asks for a reply")

    from transformers import AutoTokenizer

    template, requests = Template(AutoTokenizer.from_pretrained(model)), [one for _, one in read]
    measured = (latest(data_folder(None), model) or Verdicts()).rewrites
    return Traffic(
        _traces(read, planned(requests, template, config, "off", BLOCK)),
        _traces(read, planned(requests, template, config, None, BLOCK, measured)),
    )


def _traces(read: Sequence[tuple[Path, Recorded]], plans: Iterable[Planned]) -> list[Trace]:
    traces = defaultdict[tuple[str, str | Path], Trace](list)
    before: dict[tuple[str, str | Path], Recorded] = {}
    places: dict[tuple[object, str], int] = {}  # in its trace, by a turn's lease
    for (file, request), (cost, plan, reply, planner, lease) in zip(read, plans, strict=True):
        if plan is None:
            raise ValueError(f"{file}, line {request.line}: {cost.refused}")
        trace = traces[key := (request.tenant, request.conversation or file)]
        parent = (conversation := plan.request.turn.conversation).parent
        written = [
            reply.reasoning,
            reply.text,
            *(json.dumps([one.name, one.arguments]) for one in reply.calls),
        ]
        trace.append(
            TraceTurn(
                pause_s=_pause(before[key], request) if trace else 0,
                prompt=len(plan.tokens),
                shared=planner.head_tokens(plan),
                output=request.output_tokens or planner.encoder.count("".join(written)),
                hashes=block_hashes(request.tenant, plan.tokens, BLOCK),
                calls=bool(reply.calls),
                parent=places.get((key, parent.lease)) if parent and conversation.continues else None,
            )
        )
        before[key], places[key, lease] = request, len(trace) - 1
    # No later request shows a conversation's last reply.
    usual = median_low(
        [turn.output for trace in traces.values() for turn in trace if turn.output] or [_OUTPUT]
    )
    return [[replace(turn, output=turn.output or usual) for turn in trace] for trace in traces.values()]


def _pause(before: Recorded, request: Recorded) -> float:
    if before.t is None or request.t is None:
        return _PAUSE_S
    return min(max(request.t - before.t - before.seconds, 0), MAX_PAUSE_S)
