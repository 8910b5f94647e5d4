"""`warmline spec`: draft the next file of a workspace's spec. Edit it, then run this again."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warmline.server.commands.client import Client, add_options, connected
from warmline.server.context.workspace.meanings import DESIGN, REQUIREMENTS, TASKS
from warmline.server.names import key_of
from warmline.server.shapes import closed_object
from warmline.server.turn import Json, RequestError

_PHRASE: Json = {"type": "string", "minLength": 3, "maxLength": 240}


@dataclass(frozen=True)
class Step:
    """One file of a spec, and how to ask the model for it."""

    path: str
    request: str
    item: Json | None = None  # the file is a list of these, held by grammar; else it is prose
    line: Callable[[int, Any], str] = lambda number, item: ""


def _phrase(text: str, lead: str) -> str:
    """Models repeat the form's own words, and a line break would end the sentence."""
    return re.sub(rf"(?i)^(?:{lead})\s+", "", " ".join(text.split())).rstrip(".,;")


def _requirement(number: int, item: Json) -> str:
    action = _phrase(item["the_system_shall"], "(?:the system )?(?:shall|should|must)|the system")
    return f"{number}. WHEN {_phrase(item['when'], 'when|if')} THE SYSTEM SHALL {action}."


STEPS = {
    "requirements": Step(
        REQUIREMENTS,
        "Write the requirements for this goal. Each says when something happens, and what the system shall "
        "then do. Cover errors too.",
        closed_object({"when": _PHRASE, "the_system_shall": _PHRASE}),
        _requirement,
    ),
    "design": Step(
        DESIGN,
        "Write a short design in Markdown that meets the requirements: the parts and their interfaces, the "
        "data, how errors are handled, and how it is tested. Answer with the design alone.",
    ),
    "tasks": Step(
        TASKS,
        "List, in order, the coding tasks that build the design. Each is one sentence.",
        _PHRASE,
        lambda number, item: f"- [ ] {number}. {' '.join(item.split())}",
    ),
}


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline spec", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("name", metavar="NAME", help="the workspace")
    add("goal", nargs="?", default="", help="needed for the requirements; it may mention files with @path")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--all", action="store_true", help="draft all missing files, with no stop to edit")
    which.add_argument("--redo", choices=list(STEPS), help="replace this file with a new draft")
    add("--items", type=int, default=20, choices=range(1, 101), metavar="N", help="most in a list (20)")
    add("--max-tokens", type=int, default=4096, metavar="N", help="for each draft (4096)")
    add("--model", help="an alias of the server's, such as that of a stronger model")
    add_options(parser)
    args = parser.parse_args(argv)
    with connected(args) as client:
        there = {key_of(file["path"]): file["path"] for file in client.files() if file["size"]}
        missing = [name for name, step in STEPS.items() if step.path not in there]
        if not (chosen := [args.redo] if args.redo else missing if args.all else missing[:1]):
            raise RequestError(f"{args.name} has a whole spec already. --redo replaces one of its files.")
        if "requirements" in chosen and not args.goal.strip():
            parser.error("the requirements need a goal")
        for name in chosen:
            path, text = STEPS[name].path, _draft(client, name, args)
            client.put(there.get(path, path), text.encode())
            print(f"{text}\nWrote {path} in the workspace {args.name}.\n")
    if left := [name for name in missing if name not in chosen]:
        print(f"To edit it, use `warmline workspace pull` and `push`. Then run this again for the {left[0]}.")


def _draft(client: Client, name: str, args: argparse.Namespace) -> str:
    """The files before this one reach the model as the workspace's own spec."""
    step, goal = STEPS[name], f"Goal: {' '.join(args.goal.split())}\n\n" if args.goal.strip() else ""
    body: Json = {
        "model": args.model,
        "messages": [{"role": "user", "content": f"{goal}{step.request}"}],
        "max_tokens": args.max_tokens,
        "temperature": 0.3,
        "tool_choice": "none",
    }
    if step.item:
        items = {"type": "array", "items": step.item, "minItems": 1, "maxItems": args.items}
        function = {"name": f"save_{name}", "parameters": closed_object({name: items}), "strict": True}
        body["tools"] = [{"type": "function", "function": function}]
        body["tool_choice"] = {"type": "function", "function": {"name": function["name"]}}
    choice = client.chat(body)
    is_cut = choice["finish_reason"] == "length"
    if step.item is None and (text := (choice["message"]["content"] or "").strip()):
        if is_cut:
            print(f"warmline: {step.path} breaks off at --max-tokens; finish it by hand", file=sys.stderr)
        return f"{text}\n"
    if is_cut or step.item is None:
        raise RequestError(
            f"the model gave no draft of {step.path} within --max-tokens, so nothing was written"
        )
    listed = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])[name]
    unique = {json.dumps(item): item for item in listed}.values()
    lines = (step.line(number, item) for number, item in enumerate(unique, 1))
    return f"# {name.capitalize()}\n\n{goal if step.path == REQUIREMENTS else ''}" + "\n".join(lines) + "\n"
