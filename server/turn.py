"""A request, whichever protocol it came in."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from secrets import token_hex
from typing import Any, Literal

import xxhash

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.users import NOBODY, EndUser

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
Mode = Literal["auto", "required", "none"]
PrefixMode = Literal["off", "exact", "auto", "stable"]

INSTRUCTING = ("system", "developer")

_ERROR_TEXT = re.compile(
    r"\s*+(?:<\w*error\w*>|error\b|traceback \(|exception\b|failed\b|[\w.]{1,80}(?:error|exception):"
    r"|(?:[^\n]{0,80}\n){0,3}(?:process )?exit(?:ed with)? code:? -?[1-9])",
    re.IGNORECASE,
)


class RequestError(Exception):
    """A request that can't be served. The text names the cause and goes to the client."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


class TooLong(RequestError):
    """A prompt that doesn't fit."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens, self.limit = tokens, limit


class Ambiguous(RequestError):
    """A name that several end users have given to their conversations."""

    def __init__(self, name: str) -> None:
        problem = f"several end users have a conversation {name[:80]!r}. Say whose you mean, with `user`."
        super().__init__(problem, "user", 409)


def digest(*parts: str | bytes) -> bytes:
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.digest()


def hashed(*parts: str) -> int:
    """Unlike `hash`, it is the same after a restart."""
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode(errors="surrogatepass"))


@dataclass(frozen=True)
class Call:
    """A model's call to a tool."""

    id: str
    name: str
    arguments: Json

    @property
    def proof(self) -> str:
        """Its id, set apart from the ids of replies, which a Chat client can choose."""
        return f"call:{self.id}"


@dataclass(frozen=True)
class Image:
    """An image as this model takes it."""

    key: str  # a hash of its bytes
    placeholder: int  # the token that a renderer writes for it
    tokens: Sequence[int] = field(compare=False)  # that take the placeholder's place


@dataclass(frozen=True)
class EarlierTurn:
    """A turn that was served, as the ledger and the scheduler know it."""

    lease: str = ""  # names its last run; empty if another server made that
    tokens: int = 0  # in that run's prompt
    rival: str = ""  # the lease of a branch that it may have replaced


@dataclass(frozen=True)
class Conversation:
    """Which conversation a request belongs to. It is resolved once, in `server/history.py`."""

    id: str = field(default_factory=lambda: f"conv_{token_hex(12)}")
    parent: EarlierTurn | None = None  # the turn to build the prompt on
    is_proven: bool = False  # the request provably continues the parent, so the parent's text may stay
    continues: bool = False  # it is the parent's next turn or its retry, and takes over its lease
    previous: EarlierTurn | None = None  # the latest turn that it resembles, by which a miss is explained
    may_quote: bool = False  # `previous` can't be another conversation's, so a diff may show its text
    rival: str = ""  # the lease of a branch that this turn may be replacing
    secret: str = field(default_factory=lambda: token_hex(16))  # only proof hands it on
    # The request's ids that this server is known to have issued.
    issued: frozenset[str] = field(default=frozenset(), repr=False)

    def after(self, lease: str, tokens: int) -> "Conversation":
        """Once a run has ended. What the server itself adds to that, such as a fork, continues it."""
        run = EarlierTurn(lease, tokens, self.rival)
        return Conversation(self.id, run, True, True, run, True, secret=self.secret, issued=self.issued)


@dataclass(frozen=True)
class Message:
    """One message of any role. Its fields' names are part of the store's format."""

    role: Role
    parts: tuple[str, ...] = ()
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool result answers
    name: str = ""
    failed: bool = False  # the client marked this result as an error
    media: tuple[Json, ...] = ()  # all parts in Chat's form, if one of them is not text
    where: str = field(default="", compare=False)  # its place in the request, such as "input[3]"
    change: str = ""  # if the server wrote or changed it, a `ChangeKind`
    saved: int = 0  # tokens that the change freed

    @cached_property
    def text(self) -> str:
        return "\n".join(self.parts)

    @cached_property
    def urls(self) -> tuple[str, ...]:
        """Of each part that is not text. It is empty for a part that is no image."""
        images = (part.get("image_url") for part in self.media if "text" not in part)
        urls = (image.get("url") if isinstance(image, dict) else image for image in images)
        return tuple(url if isinstance(url, str) else "" for url in urls)

    @property
    def instructs(self) -> bool:
        return self.role in INSTRUCTING

    @cached_property
    def is_failure(self) -> bool:
        """Of a result. Only Anthropic's protocol has a flag for this; elsewhere the text has to say it."""
        if self.failed or _ERROR_TEXT.match(self.text):
            return True
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return False
        return isinstance(value, dict) and bool(value.get("error") or value.get("isError"))

    @cached_property
    def meaning(self) -> bytes:
        """The same for a reply that a client trimmed, respaced or gave other ids."""
        text = self.text.strip() if self.role == "assistant" else self.text
        calls = (json.dumps([call.name, call.arguments], sort_keys=True) for call in self.calls)
        return digest(self.role, text, self.reasoning.strip(), *calls)

    @cached_property
    def identity(self) -> bytes:
        return digest(self.meaning, self.name, self.call_id, *(call.id for call in self.calls))

    @cached_property
    def spelling(self) -> tuple[str, str, int]:
        """What `meaning` overlooks."""
        return (
            self.text,
            self.reasoning,
            hashed(*[repr(one.arguments) for one in self.calls]) if self.calls else 0,
        )

    @cached_property
    def size(self) -> int:
        """Roughly the bytes that it holds."""
        texts = self.text, self.reasoning, self.name, self.call_id, *map(repr, (*self.calls, *self.media))
        return 1000 + sum(text.__sizeof__() for text in texts)

    @property
    def may_change(self) -> bool:
        """Whether it may hold a client's state. Replies, results and what the server wrote are history."""
        return self.role not in ("assistant", "tool") and self.change in ("", ChangeKind.HISTORY_SUMMARISED)

    @cached_property
    def exact(self) -> bytes:
        return digest(self.identity, *self.urls) if self.media else self.identity

    @cached_property
    def outline(self) -> bytes:
        """Its identity, whatever state it holds."""
        return digest(self.role, self.name, *self.urls) if self.may_change else self.identity


@dataclass(frozen=True)
class Tool:
    """A function that the model may be offered."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    deferred: bool = False  # defined in mid-history, so not part of the head

    @cached_property
    def schema_text(self) -> str:
        return json.dumps(self.parameters, sort_keys=True)

    @cached_property
    def meaning(self) -> bytes:
        """The same in any key order."""
        return digest(self.name, self.description or "", self.schema_text)

    def definition(self) -> Json:
        """As vLLM hands it to a chat template."""
        function: Json = {"name": self.name, "description": self.description, "parameters": self.parameters}
        if self.strict is not None:
            function["strict"] = self.strict
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    """What the request's own fields say about calls."""

    mode: Mode = "auto"
    names: tuple[str, ...] | None = None  # None for all tools
    named: bool = False  # exactly one call, to the one tool in `names`
    parallel: bool = True


@dataclass(frozen=True)
class Breakpoint:
    """A place up to which the client wants the cache kept."""

    message: int  # the prefix through this message; -1 for the tools alone
    ttl_s: float


@dataclass(frozen=True)
class Clearing:
    """When tool results are offloaded, and which."""

    trigger_tokens: int | None = None
    trigger_uses: int | None = None
    keep: int = 3  # the latest results
    at_least: int = 0  # tokens that a cut must free
    exclude: tuple[str, ...] = ()  # tools
    inputs: bool | tuple[str, ...] = False  # the calls' arguments go too: all, or those of these tools


@dataclass(frozen=True)
class Summarising:
    """When a history is summarised, and how."""

    trigger_tokens: int | None = None
    instructions: str = ""
    now: bool = False  # whatever the length
    pause: bool = False  # the summary is the whole reply


@dataclass(frozen=True)
class Edits:
    """The reductions that a vendor's fields ask for."""

    clearing: Clearing | None = None
    summarising: Summarising | None = None
    thinking_turns: int | None = None  # the latest that keep their reasoning; None for all


@dataclass(frozen=True)
class Briefing:
    """What a workspace adds to the head."""

    workspace: str = ""
    sections: Mapping[str, str] = field(default_factory=dict)  # by title
    recited: str = ""  # the title of the one that is said again
    every: int = 0  # steps

    @cached_property
    def text(self) -> str:
        return "\n\n".join(f"{title}:\n{text}" for title, text in self.sections.items())


@dataclass(frozen=True)
class Turn:
    """One request of a conversation: its history so far, and what it asks for."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ToolChoice()
    tenant: str = ""
    model: str = ""
    name: str = ""  # the client's name for its conversation
    prefix: PrefixMode = "stable"
    breakpoints: tuple[Breakpoint, ...] = ()
    prefill: bool = False  # the last message is the beginning of the reply
    prewarm: bool = False
    stream: bool = False
    compare_with: str | None = None  # the id of a reply, to diagnose a miss against
    template_options: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Chat fields that go to vLLM as they are
    changes: tuple[Change, ...] = ()  # made before planning
    edits: Edits = Edits()
    briefing: Briefing = Briefing()
    aside: bool = False  # a question of the server's own, which nothing will continue
    cache_key: str = ""  # the `prompt_cache_key`, if the conversation has no other name
    correlation: bytes = b""  # a hash of `X-Correlation-ID`, which may be a conversation's or one request's
    user: str = ""  # a hash of all that the request says of its end user; part of the store's format
    end_user: EndUser = NOBODY  # the same person in any session
    standard: Mapping[str, Any] = field(default_factory=dict)  # OpenAI's fields that only a backend needs
    cited: tuple[str, ...] = ()  # the ids of earlier replies that it names, oldest first
    conversation: Conversation = field(default_factory=Conversation, compare=False)
    images: Mapping[str, Image] = field(default_factory=dict, compare=False)  # by URL, once they are read
    fetched: Mapping[str, str] = field(default_factory=dict, compare=False)  # each link as a data URL
    volatile: tuple[str, ...] = ()  # patterns of text that floats

    @property
    def session(self) -> str:
        """The name, if it is one conversation's alone. OpenAI tells clients to share a `prompt_cache_key`."""
        return "" if self.cache_key else self.name

    @property
    def queue(self) -> str:
        """The turns of one conversation have the same, and are planned in order."""
        return self.session or self.conversation.secret

    @property
    def is_side(self) -> bool:
        """Whether it may be a side request, such as one for a title, which comes under an agent's name."""
        return not self.tools and len(self.history) <= 1

    @property
    def is_new(self) -> bool:
        return not any(message.role == "assistant" for message in self.history)

    @cached_property
    def head(self) -> tuple[Message, ...]:
        return leading_instructions(self.messages)

    @cached_property
    def history(self) -> tuple[Message, ...]:
        return self.messages[len(self.head) :]

    def as_aside(self, sampling: Json) -> "Turn":
        """The same prompt, for a question of the server's own."""
        turn = replace(self, choice=ToolChoice("none"), breakpoints=(), compare_with=None, changes=())
        return replace(turn, aside=True, prefill=False, prewarm=False, stream=False, sampling=sampling)


def leading_instructions(messages: Iterable[Message]) -> tuple[Message, ...]:
    return tuple(takewhile(lambda message: message.instructs, messages))


def last_question(messages: Sequence[Message]) -> int:
    """The index of the last user's message, or 0."""
    return next((at for at in reversed(range(len(messages))) if messages[at].role == "user"), 0)


def begins_reply(history: Sequence[Message], at: int) -> bool:
    """One reply may be several messages."""
    return history[at].role == "assistant" != history[at - 1].role
