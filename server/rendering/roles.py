"""Gives system and developer messages a form that the template can take."""

import re
from collections.abc import Sequence
from dataclasses import replace

from warmline.server.rendering.parts import joined
from warmline.server.rendering.probe import Traits
from warmline.server.rendering.script import reminder
from warmline.server.rendering.spans import SENTINEL
from warmline.server.turn import Message

_CARRIED = f"{SENTINEL}noteZ"


def fitted_head(head: tuple[Message, ...], traits: Traits) -> tuple[Message, ...]:
    """The leading instructions, merged if the template needs that."""
    must_merge = _has_foreign_role(head, traits) or (len(head) > 1 and not traits.later_system)
    return (_merged(head),) if must_merge else head


def in_place(history: Sequence[Message], traits: Traits, has_head: bool = True) -> list[Message]:
    """Instructions in mid-history stay where they are: as system messages, or inside a neighbour.

    With no head, a template would take a first system message for one, and put it before the tools.
    """
    fitted: list[Message] = []
    lone = False  # the last message is a reminder that found no message to join
    for message in history:
        if message.instructs and not (traits.later_system and (fitted or has_head)):
            if fitted and fitted[-1].role == "tool" and traits.after_result:
                fitted[-1] = _carrying(fitted[-1], message.text)
                continue
            wrapped = Message("user", (reminder(message.text),))
            if fitted and fitted[-1].role in ("user", "tool"):
                fitted[-1] = joined(fitted[-1], wrapped, like=fitted[-1])
            else:
                fitted.append(wrapped)
                lone = True
            continue
        if lone and message.role == "user":  # many templates demand that roles alternate
            fitted[-1] = joined(fitted[-1], message, like=message)
        else:
            is_foreign = _has_foreign_role([message], traits)
            fitted.append(replace(message, role="system") if is_foreign else message)
        lone = False
    return fitted


def with_notes_outside(text: str, traits: Traits) -> str:
    """Takes each note out of the result that carried it through the template, into a system message.

    Models learn to distrust instructions in a result, and these templates refuse a later system message.
    """
    if not traits.after_result or _CARRIED not in text:
        return text
    end, opening, closing = traits.after_result

    def moved(match: re.Match[str]) -> str:
        said = match[1].replace(_CARRIED * 2, "\n\n")
        return f"{match[2]}{opening}{said}{closing}" if match[2] else f"\n\n{reminder(said)}"

    return re.sub(
        rf"(?s){_CARRIED}(.*?)(?<!{_CARRIED}){_CARRIED}(?!{_CARRIED})(\s*{re.escape(end)})?", moved, text
    )


def as_stock(messages: Sequence[Message], traits: Traits) -> list[Message]:
    """What vLLM does: with a developer message that the template doesn't know, all instructions go first."""
    instructions = [message for message in messages if message.instructs]
    history = [message for message in messages if not message.instructs]
    later = any(message.instructs for message in messages[1:])
    if _has_foreign_role(instructions, traits) or (later and not traits.later_system):
        return [_merged(instructions), *history]
    return list(messages)


def _has_foreign_role(messages: Sequence[Message], traits: Traits) -> bool:
    return not traits.developer_role and any(message.role == "developer" for message in messages)


def _merged(instructions: Sequence[Message]) -> Message:
    if len(instructions) == 1:
        return replace(instructions[0], role="system")
    text = "\n\n".join(message.text for message in instructions if message.text)
    return Message("system", (text,), where=instructions[0].where)


def _carrying(result: Message, note: str) -> Message:
    """The note goes before any white space that a template would trim."""
    carried = f"{_CARRIED}{note}{_CARRIED}"
    *parts, last = result.parts or ("",)
    *media, part = result.media or ({},)
    text = part.get("text", "") if result.media else last
    text = text.rstrip() + carried + text[len(text.rstrip()) :]
    if not result.media:
        return replace(result, parts=(*parts, text))
    return replace(
        result, media=(*(media if "text" in part else result.media), {"type": "text", "text": text})
    )
