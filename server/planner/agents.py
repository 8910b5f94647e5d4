"""What has been learned of a tenant's agents: where their heads change, and what all of those share."""

import json
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise

from warmline.server.history import Signature
from warmline.server.planner.floating import lift
from warmline.server.planner.places import MAX_PLACES, Place
from warmline.server.planner.view import Head
from warmline.server.rendering.parts import EMPTIED
from warmline.server.turn import Message, Tool, hashed

MAX_AGENTS = 64
MIN_GAIN_TOKENS = 1024  # that a layout must let conversations share

_MAX_PARAGRAPH = 1500
_SEPARATORS = (r"(?<=\n\n)(?!\n)", r"(?<=\n)(?!\n)", r"(?<=[.!?] )|(?<=[。！？])")


@dataclass(frozen=True)
class Layout:
    """A head as it is put in the prompt."""

    system: tuple[Message, ...]
    tools: tuple[Tool, ...]
    spans: tuple[range, ...] = ()  # of the first message, which go behind the tools

    def split(self) -> tuple[tuple[Message, ...], str]:
        """The instructions that stay, and the text that moves."""
        if not self.spans:
            return self.system, ""
        cuts = [0, *(end for span in self.spans for end in (span.start, span.stop)), None]
        texts = [self.system[0].text[start:stop] for start, stop in pairwise(cuts)]
        first = replace(self.system[0], parts=("".join(texts[::2]).rstrip(),))
        return (first, *self.system[1:]), "".join(texts[1::2]).strip()


@dataclass(frozen=True, eq=False)
class Agent:
    """Heads with the same tools and mostly the same text. It holds hashes and places, and never text."""

    tools: tuple[bytes, ...]  # in the order first seen
    lines: Signature  # without those that float
    first: int  # the first of them, which was shown whole
    stable: frozenset[int]  # the paragraphs that all its heads have had
    places: tuple[Place, ...] = ()  # the newest first


class Agents:
    """One tenant's agents, the latest first."""

    def __init__(self, count: Callable[[str], int], tools_follow: bool) -> None:
        """`tools_follow` says that the template writes the tools after the instructions."""
        self._count, self._tools_follow, self._agents = count, tools_follow, list[Agent]()
        self._lock = threading.Lock()  # for writing; a reader has the list as it was

    def of(self, head: Head) -> Agent:
        return self._find(head)

    def restore(self, head: Head, agent: Agent) -> None:
        self._put(self._find(head), agent)

    def places(self, head: Head) -> frozenset[Place]:
        return frozenset(self._find(head).places)

    def learn(self, head: Head, places: Collection[Place]) -> None:
        agent = self._find(head, places)
        known = tuple(dict.fromkeys([*places, *agent.places]))[:MAX_PLACES]
        was, now = (lift(head.system, (), own, ()).system for own in (agent.places, known))
        # A paragraph that has just lost its changing text is not yet known to vary.
        stable = agent.stable | (_hashes(now) - _hashes(was))
        self._put(agent, replace(agent, lines=_lines(now), stable=stable, places=known))

    def arrange(self, head: Head, system: tuple[Message, ...], learns: bool) -> Layout:
        """`system` is the head's, less what floats. Earlier heads only say which of its text is stable."""
        agent, paragraphs = self._find(head), _paragraphs(system)
        varies = [hashed(one.strip()) not in agent.stable for one in paragraphs]
        if 2 * sum(map(len, compress(paragraphs, varies))) > sum(map(len, paragraphs)):
            return Layout(system, head.tools)
        if learns:
            self._put(agent, replace(agent, stable=agent.stable & _hashes(system)))
        order = {meaning: at for at, meaning in enumerate(agent.tools)}
        tools = tuple(sorted(head.tools, key=lambda tool: order[tool.meaning]))
        definitions = json.dumps([tool.definition() for tool in tools], ensure_ascii=False)
        tools = tools if tools != head.tools and self._is_worth(definitions) else head.tools
        if any(varies) and hashed(head.text) != agent.first:  # that one has its own blocks in the cache
            kept = [one for one, moves in zip(paragraphs, varies, strict=True) if not moves]
            if self._is_worth("".join(kept[varies.index(True) :]) + definitions * self._tools_follow):
                spans = (range(*ends) for ends in pairwise(accumulate(map(len, paragraphs), initial=0)))
                return Layout(system, tools, tuple(compress(spans, varies)))
        return Layout(system, tools)

    def _find(self, head: Head, new: Collection[Place] = ()) -> Agent:
        """A new one, if none is known."""
        whole = _lines(head.system)
        for agent in self._agents:
            shared = agent.lines.shared(whole) if head.toolset == frozenset(agent.tools) else -1
            if 2 * shared >= agent.lines.size:
                rest = lift(head.system, (), [*agent.places, *new], ()).system
                if 2 * shared >= _lines(rest).size:
                    return agent
        return Agent(
            tuple(tool.meaning for tool in head.tools), whole, hashed(head.text), _hashes(head.system)
        )

    def _put(self, old: Agent, new: Agent) -> None:
        """One-off prompts must not push out an agent whose places cost a miss to learn."""
        with self._lock:
            agents = [new, *(one for one in self._agents if one is not old)]
            if len(agents) > MAX_AGENTS:
                agents.remove(min(agents[:0:-1], key=lambda one: bool(one.places)))
            self._agents = agents

    def _is_worth(self, text: str) -> bool:
        return self._count(text[: 16 * MIN_GAIN_TOKENS]) >= MIN_GAIN_TOKENS


def _lines(system: Sequence[Message]) -> Signature:
    return Signature.of([message for message in system if message.text != EMPTIED], ())


def _hashes(system: Sequence[Message]) -> frozenset[int]:
    return frozenset(hashed(one.strip()) for one in _paragraphs(system))


def _paragraphs(system: Sequence[Message]) -> list[str]:
    text = system[0].text if system else ""
    return list(_split(text, min(_MAX_PARAGRAPH, len(text) // 4)))


def _split(text: str, limit: int, level: int = 0) -> Iterator[str]:
    """Paragraphs, so that a line moves with its context; lines or sentences where those are large."""
    for part in filter(None, re.split(_SEPARATORS[level], text)):
        if len(part) > limit and level + 1 < len(_SEPARATORS):
            yield from _split(part, _MAX_PARAGRAPH, level + 1)
        else:
            yield part
