"""What changed in a head, and the words in which the model is told."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warmline.server.planner.values import skeleton, timeless, values
from warmline.server.turn import Tool

_CONTEXT = 80  # characters quoted on each side of a value in a long line
_DEFINITIONS = "You also have access to these tools. A definition here replaces an earlier one:"
_MAX_COMPARED = 200_000  # characters of changed lines; more than this is a rewrite


@dataclass(frozen=True)
class Amendment:
    """A change to the instructions that withdraws nothing."""

    replaced: tuple[str, ...]  # what to say of each line with a new value
    added: tuple[tuple[str, str], ...]  # the line that it follows, and the new text
    temporal: bool  # only dates and times were replaced


def amendment(old: str, new: str) -> Amendment | None:
    """None unless every old line is still there, in order, with at most its values changed."""
    before, after = ([line for line in text.splitlines() if line.strip()] for text in (old, new))
    gone, come = Counter(before) - Counter(after), Counter(after) - Counter(before)
    if sum(map(len, gone)) + (sum(map(len, come)) if gone else 0) > _MAX_COMPARED:
        return None
    shapes = {line: skeleton(line) for line in (*gone, *come)} if gone else {}
    replaced: list[str] = []
    added: list[tuple[str, list[str]]] = []
    temporal, matched, above, adding = True, 0, "", False
    for line in after:
        expected = before[matched] if matched < len(before) else ""
        revalued = expected in gone and line in come and shapes[line] == shapes[expected]
        if line != expected and not revalued:
            if not adding:
                added.append((above, []))
            added[-1][1].append(line)
            adding = True
            continue
        if line != expected:
            is_time = timeless(expected) == timeless(line)
            # A bare value says nothing without the line above it.
            label = f"{above}\n" if above and _is_bare(shapes[line]) else ""
            replaced.append(label + _replacement(expected, line, is_time))
            temporal &= is_time
        matched, above, adding = matched + 1, line.strip()[-_CONTEXT:], False
    if matched < len(before):
        return None
    return Amendment(tuple(replaced), tuple((anchor, "\n".join(run)) for anchor, run in added), temporal)


def _is_bare(shape: str) -> bool:
    return not any(character.isalpha() for character in shape)


def _replacement(old: str, new: str, is_time: bool) -> str:
    """A later time speaks for itself. Any other value has to withdraw the old one."""
    if len(new) <= 4 * _CONTEXT:
        return new.strip() if is_time else f'"{old.strip()}" has changed to "{new.strip()}".'
    windows: list[list[int]] = []
    for before, after in zip(values(old), values(new), strict=False):
        if before[0] != after[0]:
            if not windows or after.start() - _CONTEXT > windows[-1][1]:
                windows.append([max(after.start() - _CONTEXT, 0), 0])
            windows[-1][1] = after.end() + _CONTEXT
    return "\n".join(f"Your instructions now read: ... {new[start:end]} ..." for start, end in windows)


def values_note(lines: Iterable[str]) -> str:
    """Small models overlook a bare line in mid-history."""
    return "\n".join(["Use this up-to-date information when you answer:", *lines])


def moved_note(text: str) -> str:
    return f"Use this information when you answer:\n{text}"


def additions_note(added: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(
        "Added to your instructions"
        + (f", after {json.dumps(anchor, ensure_ascii=False)}" if anchor else "")
        + f":\n{text}"
        for anchor, text in added
    )


def tools_note(tools: Sequence[Tool]) -> str:
    definitions = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in tools)
    return f"{_DEFINITIONS}\n<tools>\n{definitions}\n</tools>"


def defines_tools(text: str) -> bool:
    return text.startswith(_DEFINITIONS)


def allowed_note(allowed: Sequence[str], known: Sequence[str], before_call: bool) -> str:
    """A note that stands before a call must not seem to forbid that call."""
    denied = [name for name in known if name not in allowed]
    if not denied:
        rule = "all tools are available again"
    elif len(denied) < len(allowed):
        rule = f"all tools are available, except: {', '.join(denied)}"
    else:
        rule = f"only these tools are available: {', '.join(allowed)}"
    return f"{'After your next call' if before_call else 'From now on'}, {rule}."
