"""An engine with no model, so that the real service runs in milliseconds."""

import asyncio
from array import array
from collections import deque
from types import SimpleNamespace

from warmline.server.backends.engine import Engine
from warmline.server.planner.miss import shared_length
from warmline.server.planner.planner import Limits
from warmline.server.reply import End, Ending, Start, Usage
from warmline.server.turn import Image


class ScriptedEngine(Engine):
    """It gives `replies` in turn, and `answer` to the server's own questions.

    Its cache has blocks of one token, and never evicts.
    """

    parses_calls, placeholder = True, None

    def __init__(self, context):
        self.limits, self.replies, self.answer = Limits(context, 1), deque(), None
        self.reason, self.meanwhile = "stop", lambda job: None
        self.runs, self.released, self._seen = [], [], []

    def proxy(self, job):
        made = {
            "prompt": job.tokens or (),
            "generated": {0: []},
            "interrupted": False,
            "loaded": (0, 0),
            **dict.fromkeys(("drafted", "looped", "queue_s", "prefill_s"), 0),
            "first_token_at": None,
        }
        return SimpleNamespace(has_begun=lambda: True, **made)

    async def start(self, job, proxy, http_request):
        return self._events(job)

    async def _events(self, job):
        tokens = array("I", job.tokens or ())
        usage = Usage(len(tokens), max((shared_length(seen, tokens[:-1]) for seen in self._seen), default=0))
        self.runs.append((job, usage))
        if not job.turn.aside:
            self._seen.append(tokens)
            self.meanwhile(job)
        reply = self.answer if job.turn.aside else self.replies.popleft()
        issued = tuple(call.proof for call in reply.calls)
        yield Start(usage)
        yield End((Ending(reply, "tool_calls" if reply.calls else self.reason, None, issued),), usage, {})

    async def image(self, url, tenant):
        """Each takes 200 tokens."""
        return Image(url, self.placeholder, [self.placeholder] * 200)

    async def count(self, job):
        raise NotImplementedError("only vLLM can render a prompt that has no plan")

    async def release(self, tenant, conversation):
        self.released.append(conversation)


def served(service, turn, options, caller):
    """The last event of its reply."""

    async def last():
        return [event async for event in await service.serve(turn, options, caller)][-1]

    return asyncio.run(last())
