"""Anthropic's `context_management`, in a request and in a reply."""

from typing import Annotated, Literal

from pydantic import Field

from warmline.server.api.common import OrEmpty, Shape
from warmline.server.reply import Tally
from warmline.server.turn import Clearing, Edits, Json, RequestError, Summarising

_COMPACT_AT = 150_000  # Anthropic's default


class Tokens(Shape):
    """An amount of input tokens."""

    type: Literal["input_tokens"]
    value: int = Field(ge=0)


class Trigger(Shape):
    """The amount of tokens or tool uses at which an edit is made."""

    type: Literal["input_tokens", "tool_uses"]
    value: int = Field(ge=0)


class Uses(Shape):
    """An amount of tool uses."""

    type: Literal["tool_uses"] = "tool_uses"
    value: int = Field(ge=0)


class ThinkingTurns(Shape):
    """An amount of turns that keep their reasoning."""

    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: int = Field(default=1, ge=1)


class ClearToolUses(Shape):
    """The edit that clears old tool results."""

    type: Literal["clear_tool_uses_20250919"]
    trigger: Trigger | None = None
    keep: Uses | None = None
    clear_at_least: Tokens | None = None
    exclude_tools: Annotated[list[str], OrEmpty] = Field(default_factory=list)
    clear_tool_inputs: bool | list[str] | None = None

    def clearing(self) -> Clearing:
        trigger = {self.trigger.type: self.trigger.value} if self.trigger else {}
        inputs = self.clear_tool_inputs
        return Clearing(
            trigger.get("input_tokens"),
            trigger.get("tool_uses"),
            keep=self.keep.value if self.keep else Clearing.keep,
            at_least=self.clear_at_least.value if self.clear_at_least else 0,
            exclude=tuple(self.exclude_tools),
            inputs=tuple(inputs) if isinstance(inputs, list) else bool(inputs),
        )


class ClearThinking(Shape):
    """The edit that clears old reasoning."""

    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | Literal["all"] = ThinkingTurns()

    def turns(self) -> int | None:
        return None if self.keep == "all" or self.keep.type == "all" else self.keep.value


class Compact(Shape):
    """The edit that summarises a long history."""

    type: Literal["compact_20260112"]
    trigger: Tokens | None = None
    instructions: str | None = None
    pause_after_compaction: bool | None = False

    def summarising(self) -> Summarising:
        trigger = self.trigger.value if self.trigger else _COMPACT_AT
        return Summarising(trigger, self.instructions or "", pause=bool(self.pause_after_compaction))


class ContextManagement(Shape):
    """The request's list of edits."""

    edits: Annotated[
        list[Annotated[ClearToolUses | ClearThinking | Compact, Field(discriminator="type")]], OrEmpty
    ] = Field(default_factory=list)


class Compaction(Shape):
    """A demand for a summary now."""

    type: Literal["summarize"]
    instructions: str | None = None


def to_edits(management: ContextManagement | None, compaction: Compaction | None) -> Edits:
    if compaction:
        if management:
            raise RequestError("compaction can't be combined with context_management", "compaction")
        return Edits(summarising=Summarising(None, compaction.instructions or "", now=True, pause=True))
    edits = management.edits if management else []
    if len({edit.type for edit in edits}) < len(edits):
        raise RequestError("context_management.edits: each type may be given once", "context_management")
    return Edits(
        next((edit.clearing() for edit in edits if isinstance(edit, ClearToolUses)), None),
        next((edit.summarising() for edit in edits if isinstance(edit, Compact)), None),
        next((edit.turns() for edit in edits if isinstance(edit, ClearThinking)), None),
    )


def applied(edits: Edits, tally: Tally) -> Json:
    """As from Anthropic, the counts are of all that is cleared from this request's history."""
    rows = [
        (edits.thinking_turns, "clear_thinking_20251015", "cleared_thinking_turns", tally.thinking_turns),
        (edits.clearing, "clear_tool_uses_20250919", "cleared_tool_uses", tally.results),
    ]
    return {
        "applied_edits": [
            {"type": kind, field: cleared.count, "cleared_input_tokens": cleared.tokens}
            for asked, kind, field, cleared in rows
            if asked and cleared.count
        ]
    }
