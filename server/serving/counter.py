"""Measures one request's windows by planning them."""

from dataclasses import replace

from warmline.server.backends.local import LocalBackend
from warmline.server.context.sizes import MEDIA_TOKENS
from warmline.server.context.window import Measured
from warmline.server.masking.policy import Mask
from warmline.server.planner.plan import Plan
from warmline.server.turn import RequestError, TooLong, Turn


class PromptCounter:
    """A counter of one request's windows, as prompts. It reads the ledger, and never changes it."""

    def __init__(self, local: LocalBackend) -> None:
        self._local = local
        self._first: Plan | None = None

    @property
    def conversation(self) -> str:
        return self._first.conversation if self._first else ""

    def measure(self, turn: Turn, mask: Mask) -> Measured:
        images = sum(url not in turn.images for message in turn.messages for url in message.urls)
        if images:  # that only vLLM can count
            turn = replace(turn, messages=tuple(replace(message, media=()) for message in turn.messages))
        try:
            plan = self._local.draft(turn, mask)
        except TooLong as error:
            return Measured(error.tokens)
        except RequestError:
            raise
        except Exception:  # the run itself will log this fault of ours, and be served plainly
            assert self._local.sizes
            return Measured(self._local.sizes.total(turn.messages) + MEDIA_TOKENS * images)
        self._first = self._first or plan
        return Measured(len(plan.tokens) + MEDIA_TOKENS * images, plan.loses_history)

    def restart(self) -> Plan | None:
        first, self._first = self._first, None
        return first
