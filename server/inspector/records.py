"""Each tenant's recent turns and totals, within a budget of memory. For the event loop alone."""

import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from secrets import token_hex

from warmline.server.config import InspectorSettings
from warmline.server.inspector.failures import WITHOUT_TEXT, Failure
from warmline.server.inspector.run import Run
from warmline.server.inspector.snapshot import Mark
from warmline.server.masking.policy import Mask
from warmline.server.memory import Chain, Charge, Meter, rechain
from warmline.server.planner.difference import Difference
from warmline.server.rendering.encoding import TokenSpan
from warmline.server.reply import End, Gain, Report, Usage
from warmline.server.timeline import Wait
from warmline.server.turn import Json, Turn

MAX_TURNS = 1000  # of a conversation, and of a tenant's first-token times and failures
_TIMED = 256  # tokens, from which a prefill's time is mostly theirs
_TITLE, _MESSAGE = 80, 400  # characters


@dataclass(frozen=True)
class Served:
    """The record of one turn, which shares its window with the turn before.

    The ledger can't stand in: it forgets what was cut.
    """

    id: str
    number: int
    at: float
    usage: Usage
    report: Report
    first_token_s: float | None
    mask: Json
    spans: Chain[TokenSpan] | None
    marks: Chain[Mark] | None
    difference: Difference | None
    charge: Charge
    drafted: int = 0  # this and the rest are as in `Run`
    wait: Wait | None = None
    hidden: tuple[str, ...] = ()
    is_cut: bool = False
    reply_id: str = ""
    gain: Gain = field(default_factory=Gain)

    @property
    def steps(self) -> int:
        """Drafts can be accepted past a reply's end."""
        return max(self.usage.output - self.drafted, min(self.usage.output, 1))


@dataclass
class Totals:
    """The sums over a conversation's or a tenant's turns."""

    turns: int = 0
    prompt: int = 0
    cached: int = 0
    missed_tokens: Counter[str] = field(default_factory=Counter)  # by cause
    missed_turns: Counter[str] = field(default_factory=Counter)
    latest_miss: dict[str, tuple[str, str]] = field(default_factory=dict)  # the turn's id, and the place
    output: int = 0
    steps: int = 0
    slowest_s: float = 0  # first token
    gain: Gain = field(default_factory=Gain)
    saved_by: Counter[tuple[str, ...]] = field(
        default_factory=Counter
    )  # tokens, by the rewrites that are off

    @property
    def recomputed(self) -> int:
        return self.missed_tokens.total() - self.missed_tokens["cold"]

    def add(self, turn: Served) -> None:
        self.turns += 1
        self.prompt += turn.usage.prompt
        self.cached += turn.usage.cached
        self.output += turn.usage.output
        self.steps += turn.steps
        self.gain += turn.gain
        self.slowest_s = max(self.slowest_s, turn.first_token_s or 0)
        if miss := turn.report.miss:
            self.missed_tokens[miss.cause] += miss.tokens
            self.missed_turns[miss.cause] += 1
            self.latest_miss[miss.cause] = turn.id, miss.where
            self.saved_by.update({miss.saved_by: miss.tokens} if miss.saved_by else {})


@dataclass
class Conversation:
    """The records of one conversation."""

    id: str
    title: str = ""
    totals: Totals = field(default_factory=Totals)
    turns: deque[Served] = field(default_factory=deque)


@dataclass
class Account:
    """All that one tenant may see."""

    totals: Totals = field(default_factory=Totals)
    first_tokens: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_TURNS))
    conversations: dict[str, Conversation] = field(default_factory=dict)  # the latest last
    turns: dict[str, Served] = field(default_factory=dict)
    runs: set[Run] = field(default_factory=set)
    failures: deque[Failure] = field(default_factory=lambda: deque(maxlen=MAX_TURNS))
    failed: int = 0


class Records:
    """The accounts of all tenants."""

    def __init__(self, settings: InspectorSettings) -> None:
        self._settings, self.meter = settings, Meter()
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self._by_age: OrderedDict[tuple[str, str], None] = OrderedDict()
        self._prefilled, self._prefill_s = 0, 0.0

    def token_s(self) -> float:
        """The mean time to prefill a token, or 0 until a prefill has been timed."""
        return self._prefill_s / max(self._prefilled, 1)

    def charge(self, tenant: str, cost: Gain) -> None:
        self.accounts[tenant].totals.gain += cost

    @contextmanager
    def running(self, turn: Turn, run: Run) -> Iterator[Run]:
        run.conversation, runs = turn.conversation.id, self.accounts[turn.tenant].runs
        runs.add(run)
        try:
            yield run
        finally:
            runs.discard(run)

    def add(self, run: Run, turn: Turn, mask: Mask, end: End) -> None:
        assert end.report
        account, name = self.accounts[turn.tenant], end.report.conversation
        conversation = account.conversations.pop(name, None) or Conversation(name)
        if self._settings.prompts and not conversation.title:
            asked = (one.parts[-1] for one in reversed(turn.history) if one.role == "user" and one.parts)
            conversation.title = next(asked, "")[:_TITLE]
        served = self._served(run, mask, run.charged(end.usage), end.report, conversation)
        if run.prefill_s and (computed := end.usage.prompt - end.usage.cached) >= _TIMED:
            self._prefilled, self._prefill_s = self._prefilled + computed, self._prefill_s + run.prefill_s
        account.runs.discard(run)
        account.conversations[name], account.turns[served.id] = conversation, served
        account.first_tokens.extend(filter(None, [] if served.hidden else [served.first_token_s]))
        account.totals.add(served)
        conversation.totals.add(served)
        conversation.turns.append(served)
        self._by_age[turn.tenant, name] = None
        self._by_age.move_to_end((turn.tenant, name))
        if len(conversation.turns) > MAX_TURNS:
            self._drop_oldest_turn(turn.tenant, name)
        while self.meter.used > self._settings.memory_mb << 20 and self._by_age:
            self._drop_oldest_turn(*next(iter(self._by_age)))

    def fail(self, tenant: str, failure: Failure) -> None:
        """An error's words may quote the request."""
        account = self.accounts[tenant]
        account.failed += 1
        message = (
            failure.message[:_MESSAGE] if self._settings.prompts or failure.cause in WITHOUT_TEXT else ""
        )
        account.failures.append(replace(failure, message=message))

    def forget(self, tenant: str, conversation: str) -> bool:
        """False if it was not known."""
        failures = self.accounts[tenant].failures
        own = [one for one in failures if one.conversation == conversation]
        for one in own:
            failures.remove(one)
        self.accounts[tenant].failed -= len(own)
        was_known = bool(own) or (tenant, conversation) in self._by_age
        while (tenant, conversation) in self._by_age:
            self._drop_oldest_turn(tenant, conversation)
        return was_known

    def hide_from(self, tenant: str, name: str, reply_id: str) -> None:
        """Drops the text of a reply's turn, and of all later ones, whose windows hold it too."""
        account = self.accounts[tenant]
        if conversation := account.conversations.get(name):
            turns = conversation.turns
            first = next((at for at, turn in enumerate(turns) if turn.reply_id == reply_id), 0)
            conversation.title = conversation.title if first else ""
            for at in range(first, len(turns)):
                hidden = replace(turns[at], spans=None, marks=None, difference=None)
                turns[at] = account.turns[hidden.id] = hidden

    def _drop_oldest_turn(self, tenant: str, name: str) -> None:
        account = self.accounts[tenant]
        del account.turns[account.conversations[name].turns.popleft().id]
        if not account.conversations[name].turns:
            del account.conversations[name], self._by_age[tenant, name]

    def _served(
        self, run: Run, mask: Mask, usage: Usage, report: Report, conversation: Conversation
    ) -> Served:
        last = conversation.turns[-1] if conversation.turns else None
        spans = marks = None
        if snapshot := run.snapshot:
            before = (last.spans, last.marks) if last else (None, None)
            spans = rechain(before[0], snapshot.spans, self.meter, lambda one: 150 + 4 * len(one.tokens))
            marks = rechain(before[1], snapshot.marks, self.meter, lambda _: 250)
        allowed = dict.fromkeys(tool.name for tool in mask.tools)
        masked = [name for name in run.defined if name not in allowed]
        texts = conversation.id, run.reply_id, *allowed, *masked, *(one.where for one in report.changes)
        size = 4000 + 120 * len(report.changes) + sum(80 + len(text) for text in texts)
        return Served(
            id=f"turn_{token_hex(12)}",
            number=conversation.totals.turns + 1,
            at=time.time(),
            usage=usage,
            report=report,
            first_token_s=sum(astuple(run.wait)) if run.wait else None,
            mask={"mode": mask.mode, "allowed": list(allowed), "masked": masked, "states": dict(mask.states)},
            spans=spans,
            marks=marks,
            difference=snapshot.difference if snapshot else None,
            charge=Charge(self.meter, size),
            drafted=run.drafted,
            wait=run.wait,
            hidden=run.hidden,
            is_cut=run.is_cut,
            reply_id=run.reply_id,
            gain=run.gain,
        )
