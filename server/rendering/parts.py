"""A message's text, taken apart and put together. Images keep their places among the parts."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.server.turn import Message

EMPTIED = "(See below.)"  # templates and tokenizers refuse an empty message, or put their own in its place


def text_of(messages: Sequence[Message]) -> str:
    """As it is compared: each part is a paragraph."""
    return "\n\n".join(part for message in messages for part in message.parts)


def with_parts(message: Message, parts: Sequence[str]) -> Message:
    """One text for each of its own. An empty one goes."""
    texts = iter(parts)
    media = [one | {"text": next(texts)} if one.get("text") else one for one in message.media]
    left = tuple(filter(None, parts)) or (() if media else (EMPTIED,))
    return replace(message, parts=left, media=tuple(one for one in media if one.get("text") != ""))


def joined(first: Message, second: Message, like: Message) -> Message:
    parts = [one.media or ({"type": "text", "text": one.text},) for one in (first, second)]
    media = (*parts[0], {"type": "text", "text": "\n\n"}, *parts[1]) if like.media else ()
    return replace(like, parts=(f"{first.text}\n\n{second.text}",), media=media)
