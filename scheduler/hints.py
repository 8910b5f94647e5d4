"""What the front end tells the engine about a request, in vLLM's `kv_hints`, which no client can set."""

from dataclasses import dataclass, field
from typing import Any

from warmline.kernels.syntax import Grammar

ACTION = "warmline"
# An abort carries nothing but ids, so these begin made-up ones. vLLM gives a client's ids other beginnings.
INTERRUPTED = "warmline.interrupted:"  # a lease follows, whose request is about to be aborted and will go on
RELEASE = "warmline.release:"  # a tenant and a conversation follow
DOUBT = "warmline.doubt:"  # the same follow. Its client has gone, so its leases are the first to give way
EMPTY = "warmline.empty:"  # for the self-test. "gpu" follows, or "ram" for both; the disk keeps its blocks
LOADED = "warmline_loaded"  # in an output's `kv_transfer_params`: the tokens from RAM, and those from disk
LOOPED = "warmline_looped"  # there too: the tokens in a passage that a thought repeated until we ended it
# A logits processor sees only a request's `extra_args`. Clients can set those too, but JSON has no bytes.
TABLE, MARKERS = "warmline_table", "warmline_markers"


@dataclass(frozen=True)
class Hints:
    """What the scheduler knows of a request beyond its tokens."""

    tenant: str = ""
    conversation: str = ""

    lease: str = ""  # names the lease that this turn may leave
    may_return: bool = False  # it has tools or a session, or is a later turn; else it is a one-off prompt
    continues: str = ""  # the lease of the turn before
    history_tokens: int = 0  # in the prompt of that turn
    rival: str = ""  # the lease of a line that this turn may be replacing
    supersedes: str = ""  # the lease of a line that is now known to be dead
    breakpoints: list[tuple[int, float]] = field(default_factory=list)  # tokens, and seconds to keep them
    call_pattern: str = ""  # finds the called tool's name in the output

    grammar: Grammar | None = None
    prefill: str = ""  # text of the grammar that the prompt already holds
    markers: list[str] = field(default_factory=list)  # control tokens that the grammar may use
    covers_thinking: bool = False  # else the grammar starts when vLLM sees the reasoning end
    finite: bool = False  # the logits processor enforces the grammar, not the scheduler
    thought_start: str = ""  # the tag that opens a thought, unless the prompt has
    thought_ends: list[str] = field(default_factory=list)  # any of which shows that the thought is over
    thought_closing: list[int] = field(default_factory=list)  # the tokens that end it, if it loops
    is_probe: bool = False  # the server's own: it is not counted, and the scheduler reports on it
    leaves_no_cache: bool = False  # its blocks are the first to be used again, so it evicts no client's
    checkpoints: list[int] = field(default_factory=list)  # tokens after which a later prompt may differ
    warm_ups: list[Grammar] = field(default_factory=list)  # to go through before the grammar is built

    @classmethod
    def of(cls, request: Any) -> "Hints":
        actions = request.kv_hints.actions if request.kv_hints else ()
        return next((cls(**action.payload) for action in actions if action.action_type == ACTION), _NONE)


_NONE = Hints()
