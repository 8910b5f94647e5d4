"""Traces of conversations with no text: sizes, pauses and block hashes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from warmline.benchmarks.hardware import Hardware
from warmline.benchmarks.inputs import files_in, read_json
from warmline.scheduler.settings import Settings

BLOCK = 64
MAX_PAUSE_S = 60.0
MAX_OUTPUT = 600
MAX_PROMPT = 2_000_000
MAX_AGENTS = 1024  # where the search for a capacity ends


class _Request(BaseModel, allow_inf_nan=False):
    t: float = 0
    prompt: int = Field(alias="in", gt=0, le=MAX_PROMPT)
    out: int = Field(ge=0)
    hash_ids: list[int]
    stop: str | None = None
    think_time: float | None = None


class _Trace(BaseModel):
    block_size: Literal[64] = 64
    tool_tokens: int = Field(default=0, ge=0)
    requests: list[_Request] = Field(min_length=1)


@dataclass(frozen=True)
class TraceTurn:
    """One request of a trace."""

    pause_s: float  # before it
    prompt: int
    shared: int  # tokens of the head, which other conversations may have too
    output: int
    hashes: list[bytes]  # of the prompt's whole blocks
    calls: bool
    parent: int | None  # the longest earlier turn that it begins with, as the planner would find it


Trace = list[TraceTurn]
Figures = dict[str, float]


class Traffic(NamedTuple):
    """The same conversations, as stock vLLM and as Warmline would lay out their prompts."""

    stock: list[Trace]
    ours: list[Trace]


@dataclass(frozen=True)
class Setup:
    """How to run traces."""

    policy: str
    conversations: int  # at once; when one ends, the next trace begins
    kv_tokens: int
    cap: int | None = None  # conversations let in; the others wait for one of them to end
    step_tokens: int = 8192
    chunk: int = 0  # the most tokens of one prefill in a step, if there is a limit
    requests: int = 256  # in a step
    block: int = BLOCK  # tokens in a hash of the traces
    fine_hits: bool = False  # within a hybrid model's blocks. Warmline always has them
    cpu_tokens: int = 0
    disk_tokens: int = 0
    speculates: bool = False
    settings: Settings = field(default_factory=Settings)
    window: int | None = None  # of cache-aware admission
    hardware: Hardware = field(default_factory=Hardware)


def least_cache(traces: Iterable[Trace]) -> int:
    """The tokens that the largest request needs."""
    return max(turn.prompt + turn.output for trace in traces for turn in trace) + BLOCK


def read_traces(folder: Path) -> list[Trace]:
    return [_turns(read_json(file, _Trace), file.name) for file in files_in(folder, ".json")]


def _turns(trace: _Trace, name: str) -> Trace:
    turns: Trace = []
    ends: dict[bytes, int] = {}
    shared = trace.tool_tokens // BLOCK  # ids are local to a file, so sharing has to be assumed
    for number, request in enumerate(trace.requests):
        ids = request.hash_ids[: request.prompt // BLOCK]
        ids += [-1 - number] * (request.prompt // BLOCK - len(ids))
        hashes = [
            (f"tools {at}" if at < shared else f"{name} {at} {id}").encode() for at, id in enumerate(ids)
        ]
        gap = request.t - trace.requests[number - 1].t if request.think_time is None else request.think_time
        turns.append(
            TraceTurn(
                pause_s=min(max(gap, 0), MAX_PAUSE_S) if number else 0,
                prompt=request.prompt,
                shared=min(shared * BLOCK, request.prompt - 1),
                output=min(max(request.out, 1), MAX_OUTPUT),
                hashes=hashes,
                calls=(request.stop or "").strip().lower() == "tool_use",
                parent=next((ends[block] for block in reversed(hashes) if block in ends), None),
            )
        )
        # A prompt's last block may hold the cue for the reply, which the next prompt spells otherwise.
        ends |= dict.fromkeys(hashes[-2:-1], number)
    return turns
