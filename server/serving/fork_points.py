"""Each conversation's latest turn, for forks to start from."""

from dataclasses import dataclass, replace

from cachetools import LRUCache

from warmline.kernels.lazy import cached_property
from warmline.server.context.tools import ServerTools
from warmline.server.turn import Briefing, Message, Turn


@dataclass(frozen=True)
class ForkPoint:
    """A conversation's latest turn and its reply, which forks start from."""

    turn: Turn  # as the model saw it, with the conversation as its run left it
    reply: Message
    tools: ServerTools

    @property
    def is_agent(self) -> bool:
        """Whether the client sent tools of its own."""
        return any(tool not in self.tools.offered(stored=True) for tool in self.turn.tools)

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        turn = self.turn
        texts = len(turn.briefing.text) + sum(map(len, turn.cited))
        texts += sum(map(len, turn.fetched.values()))
        texts += sum(len(tool.description or "") + 3 * len(tool.schema_text) for tool in turn.tools)
        rest = replace(turn, messages=(), tools=(), briefing=Briefing(), images={}, fetched={}, cited=())
        texts += len(repr(rest))  # whatever else a client can fill
        return (
            4000
            + sum([one.size for one in (*turn.messages, self.reply)])
            + 1000 * len(turn.tools)
            + 2 * texts
        )


class ForkPoints:
    """Each conversation's fork point, within a budget of memory. For the event loop alone."""

    def __init__(self, limit_bytes: int) -> None:
        self._latest: LRUCache[tuple[str, str], ForkPoint] = LRUCache(limit_bytes, lambda point: point.size)

    def add(self, point: ForkPoint) -> None:
        if point.size <= self._latest.maxsize:
            self._latest[point.turn.tenant, point.turn.conversation.id] = point

    def forget(self, tenant: str, conversation: str) -> bool:
        return self._latest.pop((tenant, conversation), None) is not None

    def get(self, tenant: str, conversation: str) -> ForkPoint | None:
        return self._latest.get((tenant, conversation))
