"""A client, a window and a planner with no engine: replies and summaries are scripted."""

import json
import random
from dataclasses import replace
from itertools import count

from support.agent import Server, tool, user

from warmline.server.config import Config, ContextSettings, StoreSettings, ToolPolicy
from warmline.server.context.budget import budget_for
from warmline.server.context.sizes import Sizes
from warmline.server.context.store import Store
from warmline.server.context.summary import SECTIONS
from warmline.server.context.tools import ServerTools
from warmline.server.context.window import Measured, Window
from warmline.server.context.workspace.briefing import briefing
from warmline.server.masking.policy import resolve
from warmline.server.turn import Call, Edits, Message, TooLong, Turn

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


class Reducing:
    def __init__(self, folder, family="granite4", longest=1 << 17, edits=None, quota_mb=1024, **settings):
        self.server, self.longest, self.edits = Server(family, context=longest + 1), longest, edits or Edits()
        self.store = Store(folder / "store.sqlite", StoreSettings(quota_mb=quota_mb))
        self.sizes = Sizes(lambda text: len(self.server.planner.encoder.tokens(text)))
        self.settings = ContextSettings(**settings) if settings or not edits else None
        self.system, self.tools, self.history = "Be brief.", [tool("read_file"), tool("run")], [user(TASK)]
        self.fields, self.answer = {}, json.dumps(dict.fromkeys(SECTIONS, "As before."))
        self.issued = set()  # as the service remembers them
        self.served, self.summaries, self.uncut, self.workspace = [], [], None, None

    def open(self):
        messages = (Message("system", (self.system,)), *self.history)
        messages = tuple(replace(message, where=f"messages[{n}]") for n, message in enumerate(messages))
        turn = Turn(
            messages, tuple(self.tools), edits=self.edits, issued=frozenset(self.issued), **self.fields
        )
        turn = replace(turn, briefing=briefing(self.workspace)) if self.workspace else turn
        budget = budget_for(self.settings, None, self.edits, self.longest)
        mask = resolve(turn, ToolPolicy(), Config())
        limit, steps = min(budget.settings.read_tokens, budget.window // 10), budget.settings.max_steps
        tools = ServerTools(self.store, turn.tenant, self.sizes, limit, steps, self.workspace)
        self.window = Window(turn, mask, budget, tools, self.measure)
        self.window.recall()
        return self.window

    def measure(self, turn, mask):
        try:
            plan = self.server.planner.plan(turn, mask, counting=True)
        except TooLong as error:
            return Measured(error.tokens)
        self.uncut = self.uncut or plan
        return Measured(len(plan.tokens), plan.loses_history)

    def run(self, reply):
        """One run of the model in the open window. True if it is to run again."""
        self.uncut = None
        while question := self.window.fit():
            plan = self.server.planner.plan(question.turn, question.mask)
            self.summaries.append((len(plan.tokens), self.server.cached(plan)))
            self.window.summarise(question, self.answer)
        turn, mask = self.window.shown()
        self.served.append(
            self.server.serve(turn, reply, mask=mask, uncut=self.uncut if self.window.was_cut else None)
        )
        self.changes = {change.kind for change in (*turn.changes, *self.window.problems)}
        return self.window.step(reply)

    def step(self, result, name="read_file", looks=(), reasoning="", **arguments):
        """One request. The model calls our tools as in `looks`, then the client's, which gives `result`."""
        reply = Message("assistant", reasoning=reasoning, calls=(call(name, **arguments),))
        self.open()
        for look in looks:
            assert self.run(Message("assistant", calls=(look,)))
        assert not self.run(reply)
        self.issued.add(reply.calls[0].proof)
        self.window.close(reply, self.issued)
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
        runs = [*self.summaries, *((len(one.plan.tokens), one.cached) for one in self.served)]
        return sum(prompt - cached for prompt, cached in runs)

    @property
    def peak(self):
        return max(*(len(one.plan.tokens) for one in self.served), *(size for size, _ in self.summaries))
