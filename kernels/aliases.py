"""The one table of released names that have moved or been renamed. Each still works from its old place.

It is here because every folder may import `kernels`. Nothing in Warmline itself uses an old name.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# The old module, and the new one. Both names give the same object.
MODULES = {
    "scheduler.lineup": "scheduler.waiting",
    "server.api.door": "server.api.middleware",
    "server.backend": "server.backends.backend",
    "server.context.database": "server.database",
    "server.context.shelf": "server.context.stored_texts",
    "server.context.workspace.briefing": "server.context.briefing",
    "server.context.workspace.mentions": "server.context.mentions",
    "server.context.workspace.names": "server.names",
    "server.engine.assembly": "server.backends.chunks",
    "server.engine.tap": "server.engine.proxy",
    "server.forks": "server.serving.forks",
    "server.hinting": "server.backends.hinting",
    "server.inspector.sight": "server.inspector.snapshot",
    "server.joining": "server.serving.accumulator",
    "server.parents": "server.serving.fork_points",
    "server.remote": "server.backends.remote",
    "server.routing": "server.serving.routing",
    "server.runner": "server.backends.local",
    "server.scale": "server.serving.counter",
    "server.service": "server.serving.service",
    "server.steering": "server.serving.steering",
}

# By today's module: a name that it had, and its name now, after the module if that is another.
NAMES: dict[str, dict[str, str]] = {
    "kernels.grammar": {
        "Bag": "BagNode",
        "Choice": "AltNode",
        "Literal": "LiteralNode",
        "Range": "RangeNode",
        "Repeat": "RepeatNode",
        "Run": "LexemeNode",
        "piece": "kernels.syntax:piece",
    },
    "scheduler.leases": {"Rank": "LeasePriority"},
    "scheduler.policy": {"Prefix": "CachedPrefix"},
    "scheduler.queue": {"LineupQueue": "QueueAdapter"},
    "scheduler.returns": {"Returns": "ReturnEstimator"},
    "scheduler.waiting": {"Lineup": "WaitingQueue", "Ticket": "QueueEntry"},
    "server.api.chat": {
        name: f"server.api.chat_in:{name}"
        for name in (
            "AllowedTools",
            "ChatMessage",
            "ChatTool",
            "Function",
            "Invocation",
            "Part",
            "StreamOptions",
            "ToolCall",
        )
    },
    "server.api.messages_in": {"ToolChoice": "AnthropicToolChoice"},
    "server.api.middleware": {"Door": "AuthMiddleware"},
    "server.api.routes": {"completions": "server.engine.http:completions"},
    "server.api.transport": {"as_refusal": "as_request_error"},
    "server.backends.backend": {"Order": "GenerationRequest"},
    "server.backends.chunks": {"Assembly": "ChunkReader"},
    "server.backends.local": {"Runner": "LocalBackend"},
    "server.backends.remote": {"Remote": "RemoteBackend"},
    "server.context.stored_texts": {"Shelf": "StoredTextReader"},
    "server.engine.generation": {"Engine": "VllmEngine", "refusals": "as_request_errors"},
    "server.engine.proxy": {"Brake": "InterruptCheck", "Tap": "EngineProxy"},
    "server.inspector.snapshot": {
        "Sight": "PromptSnapshot",
        "Stretch": "TokenSpan",
        "sight_of": "snapshot_of",
    },
    "server.masking.formats": {
        "GAP": "server.masking.spelling:GAP",
        "spaced": "server.masking.spelling:spaced",
    },
    "server.planner.notes": {
        "Amendment": "server.planner.values:Amendment",
        "amendment": "server.planner.values:amendment",
    },
    "server.serving.accumulator": {"Joined": "ReplyAccumulator"},
    "server.serving.counter": {"Scale": "PromptCounter"},
    "server.serving.fork_points": {"Parent": "ForkPoint", "Parents": "ForkPoints"},
    "server.serving.steering": {
        "MAX_CHARACTERS": "server.backends.inbox:MAX_CHARACTERS",
        "MAX_MESSAGES": "server.backends.inbox:MAX_MESSAGES",
    },
    "server.turn": {"Choice": "ToolChoice", "Prefix": "PrefixMode", "Refusal": "RequestError"},
}

# By today's module: a word in its arguments, attributes and methods, and the word now.
WORDS = {
    "scheduler.leases": {"rank": "priority"},
    "scheduler.policy": {"lineup": "queue", "ticket": "entry"},
    "scheduler.queue": {"lineup": "queue", "tickets": "entries"},
    "scheduler.waiting": {"ticket": "entry", "turn": "fair_start"},
    "server.backends.backend": {"order": "request"},
    "server.backends.engine": {"brake": "check"},
    "server.backends.local": {"order": "request"},
    "server.backends.remote": {"order": "request"},
    "server.engine.generation": {"tap": "proxy"},
    "server.engine.proxy": {"brake": "check"},
    "server.inspector.records": {"stretches": "spans"},
    "server.inspector.run": {"sight": "snapshot"},
    "server.inspector.snapshot": {"stretches": "spans"},
    "server.serving.counter": {"runner": "local"},
    "server.serving.fork_points": {"parent": "point"},
    "server.serving.forks": {"parent": "point"},
    "server.serving.service": {"parents": "fork_points", "runner": "local"},
}


class _Finder:
    """Finds the modules of the tables."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if (short := name.removeprefix("warmline.")) == name:
            return None
        if short in MODULES:
            return ModuleSpec(name, _Moved(name, ""))
        if (short in NAMES or short in WORDS) and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _Moved(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(f"warmline.{MODULES[self.name.removeprefix('warmline.')]}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        short = self.name.removeprefix("warmline.")
        vars(module)["__getattr__"] = partial(_look_up, short)
        _take_words(module, WORDS.get(short, {}), self.name)


def _look_up(module: str, name: str) -> Any:
    if name not in NAMES.get(module, ()):
        raise AttributeError(f"module 'warmline.{module}' has no attribute {name!r}")
    home, _, new = NAMES[module][name].rpartition(":")
    return getattr(import_module(f"warmline.{home or module}"), new)


def _take_words(owner: Any, words: dict[str, str], module: str) -> None:
    """Has a module's own functions and classes take the old words too."""
    for name, member in list(vars(owner).items()):
        if getattr(member, "__module__", None) != module or (name[0] == "_" and name != "__init__"):
            continue
        if inspect.isfunction(member) and inspect.signature(member).parameters.keys() & words.values():
            setattr(owner, name, _with_keywords(member, words))
        elif inspect.isclass(member) and not issubclass(member, int):
            _take_words(member, words, module)
            for old, new in words.items():
                setattr(member, old, _forwarding(new))


def _with_keywords(function: Callable[..., Any], words: dict[str, str]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **given: Any) -> Any:
        return function(*args, **{words.get(word, word): value for word, value in given.items()})

    return call


def _forwarding(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


sys.meta_path.insert(0, _Finder)
