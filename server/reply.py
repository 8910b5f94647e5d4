"""A reply as it is made, whichever protocol it leaves in: `Start`, any `Delta`s, then `End`."""

from dataclasses import asdict, dataclass
from typing import Literal

from warmline.server.planner.miss import Miss
from warmline.server.turn import Change, Json, Message


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    cached: int = 0  # part of `prompt`
    written: int = 0  # part of `prompt` that went into the cache
    output: int = 0
    reasoning: int = 0  # part of `output`


@dataclass(frozen=True)
class Diagnosis:
    """The prompt against that of a reply which the client named."""

    result: Literal["hit", "miss", "not_found", "unavailable"]
    miss: Miss | None = None
    reusable: int = 0


@dataclass(frozen=True)
class Report:
    conversation: str
    miss: Miss | None
    changes: tuple[Change, ...]

    def json(self) -> Json:
        return asdict(self)


@dataclass(frozen=True)
class Start:
    usage: Usage
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Delta:
    reasoning: str
    text: str
    chunk: Json  # vLLM's own, with the text in its one choice; Chat passes on its other fields


@dataclass(frozen=True)
class Ending:
    """How one of a reply's `n` choices ended."""

    message: Message
    reason: str  # as in Chat: "stop", "length", "tool_calls"
    stop: str | int | None


@dataclass(frozen=True)
class End:
    endings: tuple[Ending, ...]
    usage: Usage
    chunk: Json  # vLLM's last, or its whole reply if that was not streamed
    report: Report | None = None


Event = Start | Delta | End
