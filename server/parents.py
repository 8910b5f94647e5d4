"""Each conversation's latest turn, for forks to start from."""

from dataclasses import dataclass
from functools import cached_property

from cachetools import LRUCache

from warmline.server.context.tools import ServerTools
from warmline.server.turn import Message, Turn


@dataclass(frozen=True)
class Parent:
    conversation: str
    turn: Turn  # as the model saw it
    reply: Message
    tools: ServerTools

    @property
    def is_agent(self) -> bool:
        """Whether the client sent tools of its own."""
        return any(tool not in self.tools.offered(stored=True) for tool in self.turn.tools)

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        turn, messages = self.turn, (*self.turn.messages, self.reply)
        texts = sum(len(message.text) + len(message.reasoning) for message in messages) + len(
            turn.briefing.text
        )
        texts += sum(len(repr(part)) for message in messages for part in (*message.calls, *message.media))
        return 4000 + 1000 * len(messages) + 4000 * len(turn.tools) + 2 * texts


class Parents:
    """For the event loop alone."""

    def __init__(self, limit_bytes: int) -> None:
        self._latest: LRUCache[tuple[str, str], Parent] = LRUCache(limit_bytes, lambda parent: parent.size)

    def add(self, parent: Parent) -> None:
        """A request for a title, under an agent's id, doesn't take the agent's place."""
        key, turn = (parent.turn.tenant, parent.conversation), parent.turn
        known = self._latest.get(key)
        is_side = known and known.is_agent and not parent.is_agent and len(turn.history) <= 1
        if not is_side and parent.size <= self._latest.maxsize:
            self._latest[key] = parent

    def forget(self, tenant: str, conversation: str) -> bool:
        return self._latest.pop((tenant, conversation), None) is not None

    def get(self, tenant: str, conversation: str) -> Parent | None:
        return self._latest.get((tenant, conversation))
