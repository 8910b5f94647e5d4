"""Images, sound and files that the model can't take give way to a placeholder, so the session goes on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from warmline.server.changes import Change, ChangeKind
from warmline.server.turn import Json, Message, Turn

_KINDS = ("image", "audio", "video")


def with_usable_media(turn: Turn, limits: Mapping[str, int], broken: Mapping[str, str] | None = None) -> Turn:
    """`limits` are the model's, by kind; past one, the oldest go. `broken` says why URLs can't be read."""
    broken = broken or {}
    counts, messages, changes = Counter[str](), list(turn.messages), list[Change]()

    def usable(part: Json, url: str) -> Json:
        kind = next((kind for kind in _KINDS if kind in str(part.get("type"))), "file")
        counts[kind] += url not in broken
        if url not in broken and counts[kind] <= limits.get(kind, 0):
            return part
        return {"type": "text", "text": f"[{kind} left out: this model can't read it]"}

    for at, message in [pair for pair in enumerate(messages) if pair[1].media][::-1]:
        urls = list(message.urls)
        parts = [part if "text" in part else usable(part, urls.pop()) for part in reversed(message.media)][
            ::-1
        ]
        if tuple(parts) != message.media:
            messages[at] = _of_parts(message, parts)
            causes = [broken[url] for url in message.urls if url in broken][:1]
            changes.insert(0, Change(ChangeKind.CONTENT_REPLACED, ": ".join([message.where, *causes])))
    return replace(turn, messages=tuple(messages), changes=(*turn.changes, *changes)) if changes else turn


def _of_parts(message: Message, parts: list[Json]) -> Message:
    texts = tuple(part["text"] for part in parts if part.get("text"))
    return replace(message, parts=texts, media=() if all("text" in part for part in parts) else tuple(parts))
