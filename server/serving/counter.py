"""Measures one request's windows by planning them."""

from dataclasses import replace

from warmline.server.backends.local import LocalBackend
from warmline.server.context.sizes import MEDIA_TOKENS
from warmline.server.context.window import Measured
from warmline.server.masking.policy import Mask
from warmline.server.turn import RequestError, TooLong, Turn


def measured(local: LocalBackend, turn: Turn, mask: Mask) -> Measured:
    """It reads the ledger, and never changes it."""
    images = sum(url not in turn.images for message in turn.messages for url in message.urls)
    if images:  # that only vLLM can count
        turn = replace(turn, messages=tuple(replace(message, media=()) for message in turn.messages))
    try:
        plan = local.draft(turn, mask)
    except TooLong as error:
        return Measured(error.tokens)
    except RequestError:
        raise
    except Exception:  # the run itself will log this fault of ours, and be served plainly
        assert local.sizes
        return Measured(local.sizes.total(turn.messages) + MEDIA_TOKENS * images)
    return Measured(len(plan.tokens) + MEDIA_TOKENS * images, plan.loses_history)
