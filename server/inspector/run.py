"""One run of the model while it is under way. Its backend fills in what it learns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from warmline.server.inspector.snapshot import PromptSnapshot
from warmline.server.reply import Gain, Usage
from warmline.server.timeline import Wait


@dataclass(eq=False)
class Run:
    """One run of the model while it is under way."""

    conversation: str = ""
    reply_id: str = ""
    began: float = field(default_factory=time.monotonic)
    tokens: int | None = None  # in its prompt
    continues: bool = False  # a turn that was served before
    has_begun: Callable[[], bool] = lambda: False  # to make tokens
    first_token_at: float | None = None
    defined: tuple[str, ...] = ()  # the tools in its prompt
    snapshot: PromptSnapshot | None = None
    lease: str = ""  # names it to the scheduler and the ledger
    drafted: int = 0  # output tokens that took no step of their own
    queue_s: float = 0
    prefill_s: float = 0
    wait: Wait | None = None  # the client's, for the first token
    hidden: tuple[str, ...] = ()  # the server's tools that it called, if it called no others
    gain: Gain = field(default_factory=Gain)
    redone: int = 0  # cached tokens that an attempt which was given up had computed
    is_cut: bool = False  # the server has just reduced its window
    is_recorded: bool = False

    def charged(self, usage: Usage) -> Usage:
        return replace(usage, cached=usage.cached - self.redone)
