"""A reply as it is made, whichever protocol it leaves in: `Start`, any `Delta`s, then `End`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from warmline.server.changes import Change
from warmline.server.turn import Json, Message

Cause = Literal[
    "cold", "evicted", "system_changed", "tools_changed", "messages_changed", "template", "reduced"
]


@dataclass(frozen=True)
class Usage:
    """Counts of tokens."""

    prompt: int = 0
    cached: int = 0  # part of `prompt`
    written: int = 0  # part of `prompt` that went into the cache
    output: int = 0
    reasoning: int = 0  # part of `output`


def overall(runs: Sequence[Usage]) -> Usage:
    """Agents take the prompt's count for their context's size, so it is the last run's, and no sum.

    All that any run prefilled counts as not cached.
    """
    prompt = runs[-1].prompt if runs else 0
    computed = min(sum(run.prompt - run.cached for run in runs), prompt)
    written = min(sum(run.written for run in runs), computed)
    output, reasoning = sum(run.output for run in runs), sum(run.reasoning for run in runs)
    return Usage(prompt, prompt - computed, written, output, reasoning)


@dataclass(frozen=True)
class Miss:
    """Tokens that were not served from the cache, and why."""

    cause: Cause
    where: str
    tokens: int
    saved_by: tuple[str, ...] = ()  # rewrites that are off, and would have spared it


@dataclass(frozen=True)
class Composition:
    """What a window holds, in tokens that add up to its size."""

    instructions: int
    tools: int
    history: int  # the user's words, the replies, our notes and the template's own text
    task_material: int  # tool results
    free: int


@dataclass(frozen=True)
class Health:
    """The figures of one turn's window."""

    window: int
    tokens: int
    usage: float
    composition: Composition
    staleness: float
    warnings: dict[str, str]  # by kind


@dataclass(frozen=True)
class Diagnosis:
    """The prompt against that of a reply which the client named."""

    result: Literal["hit", "miss", "not_found", "unavailable"]
    miss: Miss | None = None
    reusable: int = 0


@dataclass(frozen=True)
class Iteration:
    """One run of the model, in a request that took several."""

    kind: Literal["summary", "message", "fork"]
    usage: Usage


@dataclass(frozen=True)
class Cleared:
    """How many things left the window, and their tokens."""

    count: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Tally:
    """All that has been cleared from a window."""

    results: Cleared = Cleared()
    thinking_turns: Cleared = Cleared()


@dataclass(frozen=True)
class CachedIn:
    """The cached tokens of a run, by where they were."""

    gpu: int
    ram: int
    disk: int


@dataclass(frozen=True)
class Gain:
    """Prompt tokens gained over stock vLLM, by cause. Each is negative where we cost more."""

    planner: int = 0  # changes that cost us no miss, less the notes that told of them
    leases: int = 0  # blocks that the GPU kept, and stock's would have lost
    tiers: int = 0  # blocks that came from RAM or disk

    def __add__(self, other: "Gain") -> "Gain":
        return Gain(self.planner + other.planner, self.leases + other.leases, self.tiers + other.tiers)

    @property
    def tokens(self) -> int:
        return self.planner + self.leases + self.tiers


@dataclass(frozen=True)
class Report:
    """The `warmline` field of a reply."""

    conversation: str
    miss: Miss | None
    changes: tuple[Change, ...]
    context: Health | None = None
    iterations: tuple[Iteration, ...] = ()
    cached_in: CachedIn | None = None  # None if another server made the reply

    def json(self) -> Json:
        fields = asdict(self)
        if self.miss and not self.miss.saved_by:
            del fields["miss"]["saved_by"]
        iterations = [{"kind": one["kind"], **one["usage"]} for one in fields.pop("iterations")]
        return fields | ({"iterations": iterations} if iterations else {})


@dataclass(frozen=True)
class Pending:
    """The event that says that a request is accepted, though there is nothing to send yet."""


@dataclass(frozen=True)
class Start:
    """The event of a reply's first token."""

    usage: Usage
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Compacted:
    """A summary for the client, which follows `Start`."""

    history: tuple[Message, ...]  # stands for all before it; empty if the summary failed


@dataclass(frozen=True)
class CallPiece:
    """More of a call's arguments, as JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Delta:
    """The event of more output."""

    reasoning: str
    text: str
    chunk: Json  # vLLM's own, with one choice; Chat passes on its other fields
    calls: tuple[CallPiece, ...] = ()


@dataclass(frozen=True)
class Ending:
    """How one of a reply's `n` choices ended."""

    message: Message
    reason: str  # as in Chat: "stop", "length", "tool_calls"; or "compaction"
    stop: str | int | None
    issued: tuple[str, ...] = ()  # the `proof` of each call whose id was drawn at random
    cut: CallPiece | None = None  # a last call that was never finished, as far as it came


@dataclass(frozen=True)
class End:
    """The last event, which has the whole reply."""

    endings: tuple[Ending, ...]
    usage: Usage
    chunk: Json  # vLLM's last, or its whole reply if that was not streamed
    report: Report | None = None
    tally: Tally = Tally()
    fills_window: bool = False  # the model's window had no room for all the tokens that were asked for


Event = Pending | Start | Compacted | Delta | End
