"""What changed in a head, and the words in which the model is told."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warmline.server.planner.values import skeleton, timeless, values
from warmline.server.turn import Tool

_CONTEXT = 80  # characters quoted on each side of a value in a long line
_MAX_COMPARED = 200_000  # characters of changed lines; more than this is a rewrite


@dataclass(frozen=True)
class Amendment:
    """A change to the instructions that withdraws nothing."""

    replaced: tuple[str, ...]  # lines with a new value, cut to size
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
    added: dict[int, list[str]] = {}
    temporal, matched = True, 0
    for line in after:
        expected = before[matched] if matched < len(before) else ""
        if line == expected:
            matched += 1
        elif expected in gone and line in come and shapes[line] == shapes[expected]:
            # A bare value says nothing without the line above it.
            label = before[matched - 1][-_CONTEXT:] + "\n" if matched and _is_bare(shapes[line]) else ""
            replaced.append(label + _excerpt(expected, line))
            temporal &= timeless(expected) == timeless(line)
            matched += 1
        else:
            added.setdefault(matched, []).append(line)
    if matched < len(before):
        return None
    anchored = [
        (before[at - 1].strip()[-_CONTEXT:] if at else "", "\n".join(run)) for at, run in added.items()
    ]
    return Amendment(tuple(replaced), tuple(anchored), temporal)


def _is_bare(shape: str) -> bool:
    return not any(character.isalpha() for character in shape)


def _excerpt(old: str, new: str) -> str:
    if len(new) <= 4 * _CONTEXT:
        return new.strip()
    windows: list[list[int]] = []
    for before, after in zip(values(old), values(new), strict=False):
        if before[0] != after[0]:
            if not windows or after.start() - _CONTEXT > windows[-1][1]:
                windows.append([max(after.start() - _CONTEXT, 0), 0])
            windows[-1][1] = after.end() + _CONTEXT
    return "\n".join(f"... {new[start:end]} ..." for start, end in windows)


def values_note(lines: Iterable[str]) -> str:
    return "Update, replacing the earlier value:\n" + "\n".join(lines)


def additions_note(added: Iterable[tuple[str, str]]) -> str:
    return "\n\n".join(
        f"Added to your instructions{f', after {json.dumps(anchor, ensure_ascii=False)}' if anchor else ''}:\n{text}"
        for anchor, text in added
    )


def tools_note(tools: Sequence[Tool]) -> str:
    definitions = "\n".join(json.dumps(tool.definition(), ensure_ascii=False) for tool in tools)
    return f"You also have access to these tools. A definition here replaces an earlier one:\n<tools>\n{definitions}\n</tools>"


def allowed_note(allowed: Sequence[str], known: Sequence[str]) -> str:
    denied = [name for name in known if name not in allowed]
    if not denied:
        return "All tools are available again."
    if len(denied) < len(allowed):
        return f"All tools are available now, except: {', '.join(denied)}."
    return f"Only these tools are available now: {', '.join(allowed)}."
