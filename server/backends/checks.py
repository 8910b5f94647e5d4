"""Plans a sample conversation for a model, and compares each prompt with the renderer's own."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from warmline.server.backends.offline import OfflinePlanner
from warmline.server.backends.profile import ModelProfile
from warmline.server.config import PlannerSettings
from warmline.server.masking.derivation import SAMPLE, TOOLS
from warmline.server.masking.policy import Mask
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.planner.miss import shared_length
from warmline.server.planner.plan import Limits, Plan
from warmline.server.planner.planner import Planner
from warmline.server.rendering import roles
from warmline.server.rendering.codec import any_of
from warmline.server.rendering.probe import Prober
from warmline.server.rendering.renderer import Renderer
from warmline.server.turn import Json, Message, PrefixMode, Tool, Turn

Verdict = Literal["yes", "no", "wrong"]  # it works; the model has no use for it; it would be served wrong

_SAID = re.compile(r"Said\w+\.")
_SLACK = 32  # tokens at a prompt's end that may be computed again


@dataclass(frozen=True)
class Finding:
    """One line of `warmline check`."""

    feature: str
    verdict: Verdict
    detail: str = ""


def guarded(feature: str, check: Callable[[], tuple[Verdict, str]]) -> Finding:
    try:
        return Finding(feature, *check())
    except Exception as error:  # a renderer is a program, and may raise anything
        return Finding(feature, "wrong", str(error) or type(error).__name__)


def _history(thinks: bool) -> list[Message]:
    """Two tool loops. Every message says a word of its own."""
    history = []
    for loop in "AB":
        history.append(Message("user", (f"SaidAsk{loop}. é字 \n",)))
        for step in "ab":
            call = replace(SAMPLE[0], id=f"probe00{loop}{step}", arguments={"text": f"SaidCall{loop}{step}."})
            history.append(
                Message("assistant", reasoning=f"SaidThought{loop}{step}." if thinks else "", calls=(call,))
            )
            history.append(Message("tool", (f"SaidResult{loop}{step}.\n",), call_id=call.id))
        history.append(Message("assistant", (f"SaidAnswer{loop}.",)))
    return history


@dataclass(frozen=True)
class Checks:
    """The checks of one model that need no engine."""

    renderer: Renderer
    stops: Collection[int]
    profile: ModelProfile

    def findings(self) -> list[Finding]:
        checks = {"prompts": self._prompts, "notes": self._notes, "own tokens": self._own_tokens}
        return [guarded(name, check) for name, check in (checks | {"reasoning": self._reasoning}).items()]

    def _prompts(self) -> tuple[Verdict, str]:
        for plan, stock in self._planned("exact", lambda _: 0):
            written = self.renderer.write(*stock)
            if plan.tokens.tolist() != (
                self.renderer.codec.encode(written) if isinstance(written, str) else written
            ):
                return "wrong", "the planned tokens are not those of the renderer"
        return "yes", self.profile.traits.describe()

    def _notes(self) -> tuple[Verdict, str]:
        """With a clock that moves at every turn."""
        before, kept = None, True
        for minute, (plan, stock) in enumerate(self._planned("stable", lambda number: number)):
            text, plain = (
                self.renderer.codec.decode(plan.tokens),
                self.renderer.render(*stock, datetime.now()),
            )
            said, wanted = _SAID.findall(text), _SAID.findall(plain)
            if len(said) > len({*said}) or not {*said} >= {*wanted} or f"10:{10 + minute}" not in text:
                return "wrong", "a note displaces or repeats a message"
            if before and plan.request.history[-1].role == "tool":
                kept &= shared_length(before.tokens, plan.tokens) >= len(before.tokens) - _SLACK
            before = plan
        return "yes", "" if kept else "but the renderer itself rewrites the history in a tool loop"

    def _own_tokens(self) -> tuple[Verdict, str]:
        """The model spells each reply as the renderer does, but in other tokens."""
        decode, kept = self.renderer.codec.decode, False
        for clock in (lambda _: 0, lambda number: number):
            both = zip(self._planned("stable", clock), self._planned("stable", clock, True), strict=True)
            for (plain, _), (own, _) in both:
                if "".join(decode(plain.tokens).split()) != "".join(decode(own.tokens).split()):
                    return "wrong", "a reply's own tokens would replace something else"
                kept |= plain.tokens != own.tokens
        return ("yes", "") if kept else ("no", "replies are encoded again")

    def _reasoning(self) -> tuple[Verdict, str]:
        if (tags := self.profile.think_tags) is None:
            return (
                "no",
                "it is left to vLLM's parser" if self.profile.wraps_answers else "the renderer knows of none",
            )
        render, (ask, reply, result) = Prober(self.renderer, self.stops), _history(True)[:3]
        text = render(ask, reply, result, tools=TOOLS, enable_thinking=True, thinking=True)
        if reply.reasoning in text:
            reader = ThoughtReader(Thinking(*tags, begun=False))
            if (
                reader.feed(text[text.rindex(tags[0], 0, text.index(reply.reasoning)) :])[0]
                != reply.reasoning
            ):
                return "wrong", "a thought is not read back as it was written"
        return "yes", " ... ".join(tag.strip() for tag in tags)

    def _planned(
        self, prefix: PrefixMode, minute: Callable[[int], int], generates: bool = False
    ) -> Iterator[tuple[Plan, tuple[list[Message], tuple[Tool, ...], Json]]]:
        """Each turn's plan, and what stock vLLM would have the renderer write."""
        traits, history = self.profile.traits, _history(self.profile.think_tags is not None)
        history = history if traits.tools != "not shown" else [one for one in history if _is_talk(one)]
        planner = OfflinePlanner(
            Planner(self.renderer, Limits(1 << 20, 1), PlannerSettings(), can_mask=True, traits=traits)
        )
        tools = TOOLS if traits.tools != "not shown" else ()
        replies = [index for index, message in enumerate(history) if message.role == "assistant"]
        for number, index in enumerate(replies):
            system = Message("system", (f"SaidRules.\nIt is 10:{10 + minute(number)}.",))
            turn = Turn((system, *history[:index]), tools, name="check", prefix=prefix)
            plan = planner.plan(turn, Mask("auto" if tools else "none", tools, 1, narrowed=False))
            options = {"strftime_now": datetime.now().strftime}
            yield plan, (roles.as_stock(turn.messages, traits), tools, options)
            generated = self._respelled(turn, history[index : index + 2]) if generates else []
            planner.record(history[index], generated)

    def _respelled(self, turn: Turn, following: list[Message]) -> list[int]:
        """A reply's text, through its end token, with each word of ours in several parts."""
        render, encode = Prober(self.renderer, self.stops), self.renderer.codec.encode
        prompt, whole = (render(*turn.messages, *more, tools=turn.tools) for more in ((), following))
        text = any_of(render.stops).split(whole.removeprefix(prompt))[0]
        parts = re.split("(?<=S)(?=aid)|(?<=Sa)(?=id)", text) if whole.startswith(prompt) else []
        return [token for part in parts for token in encode(part)] + [0] if parts else []


def _is_talk(message: Message) -> bool:
    return not (message.calls or message.role == "tool")
