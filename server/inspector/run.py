"""One run of the model while it is under way. Its backend fills in what it learns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from warmline.server.inspector.snapshot import PromptSnapshot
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
    is_cut: bool = False  # the server has just reduced its window
