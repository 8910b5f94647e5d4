"""A client and a planner with no engine between them."""

from array import array
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path

from support.models import GRANITE, load_tokenizer

from warmline.server.backends.offline import OfflinePlanner
from warmline.server.config import Config, PlannerSettings, ToolPolicy
from warmline.server.masking.policy import Mask, resolve
from warmline.server.planner.difference import difference
from warmline.server.planner.miss import shared_length
from warmline.server.planner.planner import Limits, Plan, Planner
from warmline.server.planner.rewrites import NONE
from warmline.server.rendering.template import Template, chat_message
from warmline.server.reply import Miss
from warmline.server.turn import Call, Message, Tool, Turn

TEMPLATES = Path(__file__).parents[1] / "templates"
HOSTED = {
    "granite4": GRANITE,
    "granite3": "ibm-granite/granite-3.3-2b-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
FAMILIES = [*HOSTED, "thinking", "strict"]
_ids = count()


@cache
def template(family):
    if family in HOSTED:
        return Template(load_tokenizer(HOSTED[family]))
    return Template(load_tokenizer(GRANITE), (TEMPLATES / f"{family}.jinja").read_text())


def tool(name, description="Does a thing"):
    return Tool(
        name,
        description,
        {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}},
    )


def user(text):
    return Message("user", (text,))


@dataclass
class Served:
    plan: Plan
    mask: Mask
    text: str
    miss: Miss | None
    cached: int
    difference: object
    lease: str

    @property
    def conversation(self):
        return self.plan.request.turn.conversation

    @property
    def kinds(self):
        return {change.kind for change in self.plan.changes}


class Server:
    """Its cache has blocks of one token, and never evicts unless `seen` is cleared."""

    def __init__(self, family="granite4", cache=None, context=1 << 20, measured=NONE, **settings):
        self.template, self.now, self.seen = template(family), datetime.now(), []
        limits, self.reply_id = Limits(context, 1, cache), ""
        self.planner = Planner(
            self.template, limits, PlannerSettings(**settings), can_mask=True, clock=lambda: self.now
        )
        self.tenants = {"": OfflinePlanner(self.planner, measured)}

    def cached(self, plan):
        return max((shared_length(seen, plan.tokens[:-1]) for seen in self.seen), default=0)

    def serve(self, turn, reply, generated=(), mask=None):
        turn = replace(
            turn, messages=tuple(replace(m, where=f"messages[{n}]") for n, m in enumerate(turn.messages))
        )
        if turn.tenant not in self.tenants:
            self.tenants[turn.tenant] = OfflinePlanner(self.planner.twin(), self.tenants[""].measured)
        own, mask = self.tenants[turn.tenant], mask or resolve(turn, ToolPolicy(), Config())
        plan, decode = own.plan(turn, mask), own.planner.encoder.decode
        cached = self.cached(plan)
        miss = own.planner.miss(plan, cached)
        self.reply_id = f"reply{next(_ids)}"
        diff = difference(plan, miss, decode)
        lease = own.record(reply, generated, cached, self.reply_id)
        self.seen.append(plan.tokens + array("I", generated[:-1]))
        return Served(plan, mask, decode(plan.tokens), miss, cached, diff, lease)

    def plain(self, turn):
        """The template's own tokens, from transformers alone."""
        messages = [
            chat_message(m, encode_arguments=False) | {"reasoning_content": m.reasoning}
            for m in turn.messages
        ]
        tools = [tool.definition() for tool in turn.tools] or None
        return self.template.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self.template.source,
            add_generation_prompt=True,
            return_dict=False,
        )


class Agent:
    def __init__(self, server, system="Be brief.", tools="abc", task="Fix the bug.", **fields):
        self.server, self.system, self.tools, self.fields = server, system, list(map(tool, tools)), fields
        self.history = [user(task)]

    @property
    def turn(self):
        return Turn((Message("system", (self.system,)), *self.history), tuple(self.tools), **self.fields)

    def step(self, result="It worked.", reasoning="", generated=()):
        """One turn, whose reply is a call that then gets a result."""
        call = Call(f"id{next(_ids):07}", "a", {"z": "é", "a": 1})
        reply = Message("assistant", reasoning=reasoning, calls=(call,))
        served = self.server.serve(self.turn, reply, generated)
        self.history += [reply, Message("tool", (result,), call_id=call.id)]
        return served

    def answer(self, then="Go on.", text="Done."):
        """One turn, whose reply is text that then gets a user's message."""
        reply = Message("assistant", (text,))
        served = self.server.serve(self.turn, reply)
        self.history += [reply, user(then)]
        return served
