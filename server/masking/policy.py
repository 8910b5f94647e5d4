"""Which tools may be called now: the operator's rules, a state machine and the request, intersected."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from warmline.server.config import Config, Machine, MachineState, Rule, ToolPolicy
from warmline.server.turn import Message, Mode, RequestError, Tool, Turn

MAX_MACHINE = 16_384  # characters of a request's own, as JSON


@dataclass(frozen=True)
class Mask:
    """The calls that one reply may make."""

    mode: Mode
    tools: tuple[Tool, ...]  # empty exactly when the mode is "none"
    max_calls: int
    narrowed: bool  # a rule took away something that `tool_choice` alone can't express
    named: bool = False
    states: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # each machine, and where it is


NO_CALLS = Mask("none", (), 1, narrowed=False)


def resolve(turn: Turn, asked: ToolPolicy, config: Config) -> Mask:
    """Each source can only take away, so a request never widens the operator's policy."""
    if (
        isinstance(asked.machine, Machine)
        and len(asked.machine.model_dump_json(exclude_defaults=True)) > MAX_MACHINE
    ):
        raise RequestError(f"warmline.tools.machine is over {MAX_MACHINE} characters", "warmline.tools")
    try:
        config.check_policy(asked, "warmline.tools")
    except ValueError as error:
        raise RequestError(str(error), "warmline.tools") from None
    defined = {tool.name for tool in turn.tools}
    _check_defined(turn.choice.names or (), defined, "tool_choice")
    for key, patterns in (("allow", asked.allow or ()), ("deny", asked.deny)):
        exact = [pattern for pattern in patterns if not re.search(r"^@|[*?\[]", pattern)]
        _check_defined(exact, defined, f"warmline.tools.{key}")

    rules: dict[str, Rule] = {"the server's policy": config.tools, "warmline.tools": asked}
    states: dict[str, str] = {}
    for place, given in (("tools", config.tools.machine), ("warmline.tools", asked.machine)):
        if given is None:
            continue
        name, machine = (given, config.machines[given]) if isinstance(given, str) else (place, given)
        states[name], rule = current_state(machine, turn.messages, config)
        rules[f"state {states[name]!r} of machine {name!r}"] = rule
    tools = tuple(
        tool
        for tool in turn.tools
        if (turn.choice.names is None or tool.name in turn.choice.names)
        and all(_permits(rule, tool.name, config) for rule in rules.values())
    )

    # A request without tools, such as one for a title, is outside the operator's demand for a call.
    modes = {source: rule.mode for source, rule in rules.items() if turn.tools or rule is asked}
    modes["tool_choice"] = turn.choice.mode
    requires = next((source for source, mode in modes.items() if mode == "required"), None)
    forbids = next((source for source, mode in modes.items() if mode == "none"), None)
    if requires and forbids:
        raise RequestError(f"{requires} requires a tool call, but {forbids} forbids one", "tool_choice")
    if requires and not tools:
        raise RequestError(f"{requires} requires a tool call, but no tool is allowed", "tool_choice")
    mode: Mode = "required" if requires else "none" if forbids or not tools else "auto"
    single = turn.choice.named or not turn.choice.parallel
    expressible = mode == turn.choice.mode and (turn.choice.named or len(tools) == len(turn.tools))
    return Mask(
        mode,
        () if mode == "none" else tools,
        max_calls=1 if single else config.mask.max_calls,
        narrowed=bool(turn.tools) and not expressible,
        named=turn.choice.named,
        states=tuple(states.items()),
    )


def _check_defined(names: Iterable[str], defined: set[str], place: str) -> None:
    for name in names:
        if name not in defined:
            raise RequestError(f"{place} names the tool {name!r}, which is not in tools", place)


def _matches(patterns: Sequence[str], name: str, config: Config) -> bool:
    groups = (config.groups[pattern[1:]] for pattern in patterns if pattern[:1] == "@")
    own = (pattern for pattern in patterns if pattern[:1] != "@")
    return any(fnmatchcase(name, one) for one in own) or any(_matches(one, name, config) for one in groups)


def _permits(rule: Rule, name: str, config: Config) -> bool:
    allowed = rule.allow is None or _matches(rule.allow, name, config)
    return allowed and not _matches(rule.deny, name, config)


def current_state(machine: Machine, messages: Sequence[Message], config: Config) -> tuple[str, MachineState]:
    """Replay the history. Nothing is stored, so retries, branches and restarts agree."""

    @cache
    def after(name: str, kinds: tuple[str, ...], tool: str) -> str:
        moves = (move for move in machine.states[name].next if move.on in kinds)
        return next((move.to for move in moves if _matches(move.tools, tool, config)), name)

    name = machine.start
    for kinds, tool in _events(messages):
        name = after(name, kinds, tool)
    return name, machine.states[name]


def _events(messages: Sequence[Message]) -> Iterator[tuple[tuple[str, ...], str]]:
    tools: dict[str, str] = {}
    for message in messages:
        if message.role == "user":
            yield ("user",), ""
        elif message.role == "tool":
            yield ("result", "failure" if message.is_failure else "success"), tools.get(message.call_id, "")
        elif message.role == "assistant" and not message.calls:
            yield ("reply",), ""
        for call in message.calls:
            tools[call.id] = call.name
            yield ("call",), call.name
