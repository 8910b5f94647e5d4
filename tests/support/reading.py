"""A request in each protocol, as the `Turn` that it is read as."""

from warmline.server.api.chat import Chat
from warmline.server.api.messages import Messages
from warmline.server.api.responses import Responses

HELLO = {"role": "user", "content": "Hello"}


def chat(*messages, headers=(), **fields):
    return Chat({"messages": list(messages), **fields}, dict(headers)).turn


def anthropic(*messages, **fields):
    return Messages({"messages": list(messages), "max_tokens": 5, **fields}, {}).turn


def responses(*items, **fields):
    return Responses({"input": list(items), **fields}, {}).turn
