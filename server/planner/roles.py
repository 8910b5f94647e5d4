"""Gives system and developer messages a form that the template can take."""

from collections.abc import Sequence
from dataclasses import replace

from warmline.server.planner.probe import Traits
from warmline.server.turn import Message, leading_instructions


def split_head(
    messages: Sequence[Message], traits: Traits
) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The leading instructions, merged if the template needs that, and the history after them."""
    head: Sequence[Message] = leading_instructions(messages)
    size = len(head)
    if _has_foreign_role(head, traits) or (size > 1 and not traits.later_system):
        head = [_merged(head)]
    return tuple(head), tuple(messages[size:])


def in_place(history: Sequence[Message], traits: Traits) -> list[Message]:
    """Instructions in mid-history stay where they are: as system messages, or inside a neighbour."""
    fitted: list[Message] = []
    lone = False  # the last message is a reminder that found no message to join
    for message in history:
        if message.instructs and not traits.later_system:
            reminder = Message("user", (f"<system-reminder>\n{message.text}\n</system-reminder>",))
            if fitted and fitted[-1].role in ("user", "tool"):
                fitted[-1] = _joined(fitted[-1], reminder, like=fitted[-1])
            else:
                fitted.append(reminder)
                lone = True
            continue
        if lone and message.role == "user":  # many templates demand that roles alternate
            fitted[-1] = _joined(fitted[-1], message, like=message)
        else:
            is_foreign = _has_foreign_role([message], traits)
            fitted.append(replace(message, role="system") if is_foreign else message)
        lone = False
    return fitted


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


def _joined(first: Message, second: Message, like: Message) -> Message:
    return replace(like, parts=(f"{first.text}\n\n{second.text}",))
