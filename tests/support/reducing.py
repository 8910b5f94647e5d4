"""A client and the real service, with scripted replies and summaries."""

import asyncio
import json
import random
from dataclasses import dataclass, replace
from itertools import count

from support.agent import template, tool, user
from support.scripted import ScriptedEngine, served

from warmline.server.backends.backend import Caller
from warmline.server.backends.local import LocalBackend
from warmline.server.config import Config, ContextSettings, Options, StoreSettings, WorkspaceSettings
from warmline.server.context.store import Store
from warmline.server.context.summary import SECTIONS
from warmline.server.context.workspace.files import Workspaces
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import Mask
from warmline.server.planner.planner import Planner
from warmline.server.reply import Miss
from warmline.server.serving.service import Service
from warmline.server.turn import Call, Edits, Message, Turn

TASK = "Review every file under src for unsafe SQL, and never edit one."
ERROR = "Error: src/missing.py does not exist"
_WORDS = "value index order total count result return import class while token".split()
_ids = count()


def source(seed, tokens):
    """Lines of ten tokens."""
    draw = random.Random(seed)
    lines = (f"{' '.join(draw.choices(_WORDS, k=9))}\n" for _ in range(tokens // 10))
    return f"# file {seed}\n{''.join(lines)}# end of {seed}\n"


def call(name, /, **arguments):
    return Call(f"call_{next(_ids):024x}", name, arguments)


@dataclass
class Ran:
    """One run of the model."""

    tokens: list
    text: str
    mask: Mask
    cached: int
    miss: Miss | None
    kinds: set


class Watched(Service):
    async def _open(self, *args, **options):
        self.window = await super()._open(*args, **options)
        return self.window

    async def opened(self, turn, options):
        turn, _ = await self.conversations.resolved(turn)
        return await self._open(*await self._settle(turn, options), options)


class Reducing:
    def __init__(self, folder, family="granite4", longest=1 << 17, edits=None, quota_mb=1024, **settings):
        self.folder, self.family, self.longest, self.edits = folder, family, longest, edits or Edits()
        self.store = Store(folder / "store.sqlite", StoreSettings(quota_mb=quota_mb))
        self.settings = ContextSettings(**settings) if settings or not edits else None
        self.system, self.tools, self.history = "Be brief.", [tool("read_file"), tool("run")], [user(TASK)]
        self.fields, self.answer = {}, json.dumps(dict.fromkeys(SECTIONS, "As before."))
        self.served, self.summaries, self.workspace = [], [], None
        self.restart()

    def restart(self, saved=None):
        config, self.engine = Config(), ScriptedEngine(self.longest + 1)
        self.planner = Planner(template(self.family), self.engine.limits, config.planner, can_mask=True)
        local = LocalBackend(self.engine, config, self.planner, MaskCompiler(FORMATS["hermes"]))
        local.can_call = True  # also on a template that shows no tools
        self.service = Watched(local, config, self.store, Workspaces(self.folder, WorkspaceSettings()))
        self.sizes = local.sizes
        if saved:
            self.service.conversations.restore(saved)

    @property
    def window(self):
        """Of the latest request."""
        return self.service.window

    def request(self):
        messages = (Message("system", (self.system,)), *self.history)
        messages = tuple(replace(message, where=f"messages[{n}]") for n, message in enumerate(messages))
        turn = Turn(messages, tuple(self.tools), edits=self.edits, **self.fields)
        name = self.workspace and self.workspace.name
        return turn, Options(prefix=turn.prefix, context=self.settings, workspace=name)

    def open(self):
        """The next request's window, before anything new is cut."""
        return asyncio.run(self.service.opened(*self.request()))

    def serve(self, *replies, reply_id=None, steer=None):
        """One request, in which the model gives `replies`. Returns the one that the client gets."""
        engine, (turn, options) = self.engine, self.request()
        engine.replies.clear()
        engine.replies += replies
        engine.runs, engine.answer = [], Message("assistant", (self.answer,))
        engine.meanwhile = lambda job: steer and job.check.inbox.post(steer)
        end = served(self.service, turn, options, Caller(reply_id or f"reply{next(_ids)}", None))
        assert not engine.replies
        self.summaries += [(usage.prompt, usage.cached) for job, usage in engine.runs if job.turn.aside]
        own = [(job, usage) for job, usage in engine.runs if not job.turn.aside]
        records = list(self.service.records.accounts[turn.tenant].turns.values())[-len(own) :]
        for (job, usage), record in zip(own, records, strict=True):
            text, kinds = (
                self.planner.encoder.decode(job.tokens or ()),
                {c.kind for c in record.report.changes},
            )
            self.served.append(Ran(job.tokens, text, job.mask, usage.cached, record.report.miss, kinds))
        self.report, self.changes = end.report, {change.kind for change in end.report.changes}
        return end.endings[0].message

    def step(self, result, name="read_file", looks=(), reasoning="", **arguments):
        """One request. The model calls our tools as in `looks`, then the client's, which gives `result`."""
        last = Message("assistant", reasoning=reasoning, calls=(call(name, **arguments),))
        reply = self.serve(*(Message("assistant", calls=(look,)) for look in looks), last)
        self.history += [reply, Message("tool", (result,), call_id=reply.calls[0].id)]
        return self.served[-1]

    def read(self, files, tokens):
        for number in files:
            self.step(source(number, tokens), path=f"src/f{number}.py")
        return self.step("ok", "run")

    def look(self, tool, /, **arguments):
        """The result of one of our tools."""
        self.open().step(Message("assistant", calls=(call(tool, **arguments),)))
        return self.window.messages[-1].text

    @property
    def prefilled(self):
        runs = [*self.summaries, *((len(one.tokens), one.cached) for one in self.served)]
        return sum(prompt - cached for prompt, cached in runs)

    @property
    def peak(self):
        return max(*(len(one.tokens) for one in self.served), *(size for size, _ in self.summaries))
