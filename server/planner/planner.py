"""Plans a turn, and records it once it is served. For one thread at a time."""

import secrets
import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner import briefing, notes, roles, values
from warmline.server.planner.encoding import Encoder, Unplannable, flatten, images_in
from warmline.server.planner.layout import Layout, Layouts
from warmline.server.planner.ledger import Entry, Ledger, Lineage
from warmline.server.planner.memory import Charge, extend, rechain
from warmline.server.planner.miss import Comparison, Difference, compare, difference
from warmline.server.planner.probe import Traits, probe
from warmline.server.planner.prompt import Prompt, Prompter
from warmline.server.planner.renderer import Renderer
from warmline.server.planner.view import Annotator, Note, View
from warmline.server.reply import Miss
from warmline.server.turn import Image, Message, TooLong, Turn


@dataclass(frozen=True)
class Limits:
    """The engine's sizes, in tokens."""

    context: int
    block: int
    cache: int | None = None  # None if unknown, as with an offload tier


@dataclass(frozen=True)
class Plan:
    """The prompt for a turn, and how it was arrived at."""

    tokens: "array[int]"
    conversation: str
    changes: tuple[Change, ...]
    breakpoints: tuple[tuple[int, float], ...]  # tokens, and seconds to keep them
    lease: str
    lineage: Lineage
    prompt: Prompt
    view: View
    view_before: View
    settled: int
    parent: Entry | None  # the turn whose history this one begins with
    previous: Entry | None  # the conversation's last turn; not the parent if history was rewritten
    cold: bool  # laid out afresh, since the cache had lost it anyway
    cut: bool = False  # by the server, so no later turn will continue `previous`

    @property
    def continues(self) -> Entry | None:
        """The turn whose blocks this one takes over."""
        return self.parent if self.parent and self.parent.conversation == self.conversation else None

    @property
    def images(self) -> list[tuple[int, str, Image]]:
        """Each one's offset among the tokens, and its URL."""
        urls = [url for message in self.lineage.history for url in message.urls]
        return [
            (at, url, image) for (at, image), url in zip(images_in(self.prompt.pieces), urls, strict=True)
        ]

    def in_place_of(self, uncut: "Plan") -> "Plan":
        """A history that the server has just cut goes on from the same turn as the uncut one."""
        previous = uncut.previous or self.previous
        return replace(self, previous=previous, conversation=uncut.conversation, cut=True)

    @property
    def loses_history(self) -> bool:
        """The conversation has been served before, and yet none of its history can be in the cache."""
        return self.cold or (self.previous is not None and self.view.shown is not self.previous.view.shown)

    @property
    def rival(self) -> str:
        """The lease of a line that this one may be replacing. A side request has other instructions."""
        if self.previous is None or self.previous is self.parent:
            return ""
        return self.previous.lease if self.previous.view.told.text == self.lineage.head.text else ""


@dataclass(frozen=True)
class Outcome:
    """What the engine made of a plan."""

    reply_id: str
    reply: Message
    generated: Sequence[int]
    finished: bool
    cached: int
    issued: Collection[str] | None = None  # the calls' ids that prove descent; None for all


class Planner:
    """The maker of plans, and the keeper of the ledger."""

    def __init__(
        self,
        template: Renderer,
        limits: Limits,
        settings: PlannerSettings,
        *,
        can_mask: bool,
        stops: Collection[int] = (),
        think_end: str = "</think>",
        clock: Callable[[], datetime] = datetime.now,
        traits: Traits | None = None,
    ) -> None:
        self.traits = traits or probe(template, stops)
        self.ledger = Ledger(settings.ledger_mb << 20)
        self.encoder = Encoder(template.codec, self.traits, self.ledger.meter)
        self._renderer = template
        self._prompter = Prompter(template, self.traits, self.encoder, limits.context - 1, think_end)
        self._layouts = Layouts(self.traits, self._count)
        self._limits, self._settings, self._can_mask, self._clock = limits, settings, can_mask, clock
        self._written = 0
        values.warm_up()

    def plan(self, turn: Turn, mask: Mask, *, counting: bool = False) -> Plan:
        """When only `counting` tokens, nothing is learned and any length is accepted."""
        if turn.prefix == "stable" and not self.traits.takes_notes:
            turn = replace(turn, prefix="exact")
        turn = turn if turn.prefix == "stable" else briefing.inlined(turn)
        unread = [one for one in turn.history if not all(url in turn.images for url in one.urls)]
        if unread := [one for one in turn.head if one.media] + unread:
            raise Unplannable(unread[0].where)
        system, history = roles.split_head(turn.messages, self.traits)
        shown = self.traits.tools != "not shown"
        tools = tuple(tool for tool in turn.tools if shown and not tool.deferred)
        lineage = Lineage.of(turn, self.ledger.head(turn.tenant, system, tools), history)

        parents = self.ledger.parents(lineage)
        for parent in parents if turn.prefix != "off" else ():
            if not self._is_cold(parent) and (plan := self._continued(lineage, mask, parent)):
                return plan
        learn = not (counting or turn.aside)
        plan = self._afresh(lineage, mask, parents[0] if parents else None, learn)
        if len(plan.tokens) >= self._limits.context and not counting:
            raise TooLong(len(plan.tokens), self._limits.context - 1)
        return plan

    def cue(self, turn: Turn) -> str:
        """How the prompt of a turn with no plan ends, as far as its text alone can tell."""
        messages = roles.as_stock([replace(one, media=()) for one in turn.messages], self.traits)
        options = {**turn.template_options, "add_generation_prompt": not turn.prefill}
        return self._renderer.render(
            messages, turn.tools, options | {"continue_final_message": turn.prefill}, self._clock()
        )

    def _continued(self, lineage: Lineage, mask: Mask, parent: Entry) -> Plan | None:
        """The parent's prompt and an appended remainder, if the promises allow that."""
        retry = parent.length == len(lineage.history)
        before, settled = (parent.view_before, parent.settled) if retry else (parent.view, parent.length)
        annotator = self._annotator(lineage, settled)
        view = annotator.instructions(before, lineage.head)
        view = view and annotator.tools(view, lineage.head, self._can_mask)
        if view is None or (lineage.is_new and view.briefed != lineage.turn.briefing):
            return None
        view = annotator.dates(replace(view, told=lineage.head), self._dates())
        if not lineage.turn.aside or view.briefed != lineage.turn.briefing:
            view = briefing.updated(annotator, view, lineage.turn.briefing, lineage.history)
        if view.private and not lineage.proves(parent):
            return None
        if lineage.turn.prefix == "exact" and (view.notes or view.private):
            return None
        view = self._announce(annotator, view, lineage, mask)
        if view.note_tokens > self._settings.note_tokens and len(view.notes) > len(before.notes):
            return None
        prompt = self._prompter.stable(lineage, view, parent)
        plan = self._plan(lineage, view, before, settled, parent, prompt)
        return plan if len(plan.tokens) < self._limits.context else None

    def _afresh(self, lineage: Lineage, mask: Mask, parent: Entry | None, learn: bool) -> Plan:
        turn, head = lineage.turn, lineage.head
        layout = Layout(head.system, head.tools)
        if turn.prefix == "stable" and lineage.is_new and not (parent and lineage.proves(parent)):
            layout = self._layouts.arrange(turn.tenant, head.system, head.tools, learn)
        moved = Note(0, notes.moved_note(layout.moved), Change(ChangeKind.VARYING_PART_MOVED, head.where), 0)
        before = View(
            shown=self.ledger.head(turn.tenant, layout.system, layout.tools),
            told=head,
            known={tool.name: tool for tool in layout.tools},
            allowed=frozenset(tool.name for tool in head.tools),
            born=self._clock(),
            dates=self._dates(),
            notes=(moved,) if layout.moved else (),
        )
        annotator, before = self._annotator(lineage, 0), briefing.opened(before, turn.briefing)
        view = briefing.updated(annotator, before, turn.briefing, lineage.history)
        view = self._announce(annotator, view, lineage, mask)
        prompter, is_plain = self._prompter, turn.prefix == "off"
        prompt = prompter.plain(lineage, view) if is_plain else prompter.stable(lineage, view, parent)
        plan = self._plan(lineage, view, before, 0, parent, prompt)
        return replace(plan, cold=parent is not None and self._is_cold(parent))

    def _annotator(self, lineage: Lineage, settled: int) -> Annotator:
        """Notes go before what the model must answer: a new question, or its call and the results.

        A small model that finds a note after a result answers the note, and never reports the result.
        """
        history = lineage.history
        position = call = len(history) - lineage.turn.prefill
        while call > settled and history[call - 1].role == "tool":
            call -= 1
        if position > settled and history[position - 1].role == "user":
            position -= 1
        elif settled < call < position and history[call - 1].calls and self._settings.notes == "before_call":
            return Annotator(call - 1, self._count, before_call=True)
        return Annotator(position, self._count)

    def _announce(self, annotator: Annotator, view: View, lineage: Lineage, mask: Mask) -> View:
        """With no choice of tool to make, there is nothing to tell, and the prompt stays as it is."""
        turn = lineage.turn
        if turn.prefix != "stable" or turn.aside or mask.mode == "none" or mask.named or not view.known:
            return view
        deferred = [tool.name for tool in turn.tools if tool.deferred]
        return annotator.allowed(view, [tool.name for tool in mask.tools], deferred)

    def _plan(
        self, lineage: Lineage, view: View, before: View, settled: int, parent: Entry | None, prompt: Prompt
    ) -> Plan:
        turn, head = lineage.turn, lineage.head
        changes = [note.change for note in view.notes] + prompt.changes
        if view.known.keys() - {tool.name for tool in head.tools}:
            changes.append(Change(ChangeKind.TOOL_KEPT_AND_MASKED, "tools"))
        if view.shown.toolset == head.toolset and repr(view.shown.tools) != repr(head.tools):
            changes.append(Change(ChangeKind.TOOL_ORDER_KEPT, "tools"))
        previous = self._previous(lineage, parent)
        related = previous if previous and self.ledger.is_same_conversation(lineage, previous) else None
        return Plan(
            tokens=flatten(prompt.pieces),
            conversation=turn.conversation or (related.conversation if related else turn.new_id),
            changes=tuple(dict.fromkeys(changes)),
            breakpoints=tuple(
                (self._offset(prompt, lineage, point.message), point.ttl_s) for point in turn.breakpoints
            ),
            lease=secrets.token_hex(8),
            lineage=lineage,
            prompt=prompt,
            view=view,
            view_before=before,
            settled=settled,
            parent=parent,
            previous=previous,
            cold=False,
        )

    def _offset(self, prompt: Prompt, lineage: Lineage, index: int) -> int:
        """The tokens through a message: to the end of its text, or else to where the next text begins.

        A template interleaves the head's parts, so a breakpoint anywhere in the head keeps all of it.
        """
        index -= len(lineage.turn.messages) - len(lineage.history)
        own, spans = lineage.history[index] if index >= 0 else None, prompt.spans
        if own and not (own.calls or own.media) and (span := spans.get(("history", index))):
            return self.encoder.offset(prompt.pieces, span.end)
        later = [("history", at) for at in range(max(index + 1, 0), len(lineage.history))]
        starts = [spans[key].start for key in [*later, *([] if own else [("note", 0)])] if key in spans]
        return self.encoder.offset(prompt.pieces, min(starts, default=sys.maxsize))

    def _previous(self, lineage: Lineage, parent: Entry | None) -> Entry | None:
        shared = parent.length if parent else 0
        replies = [index for index, message in enumerate(lineage.history) if message.role == "assistant"]
        if parent and replies[-1:] == [shared]:
            return parent
        last = None if parent and shared == len(lineage.history) else self.ledger.last_seen(lineage, shared)
        # A request for a title is no conversation's last turn.
        if last and (replies or last.view.told.tools or last.view.told.text == lineage.head.text):
            return last
        # Two conversations that only begin with the same words have lost nothing to each other.
        strangers = parent and parent.client_id and lineage.turn.conversation not in ("", parent.client_id)
        return None if strangers and not replies else parent

    def _is_cold(self, entry: Entry) -> bool:
        """The engine has filled its whole cache since, and no lease protects the entry."""
        flushed = self._limits.cache is not None and self._written - entry.written > self._limits.cache
        return flushed and self._clock().timestamp() > entry.leased_until

    def _dates(self) -> tuple[str, ...]:
        return tuple(self._clock().strftime(form) for form in self.traits.dates)

    def _count(self, text: str) -> int:
        return len(self.encoder.tokens(text))

    def miss(self, plan: Plan, cached: int) -> Miss | None:
        block = self._limits.block
        if plan.previous is None:
            lost = (len(plan.tokens) - 1) // block * block - cached
            return Miss("cold", "", len(plan.tokens) - cached) if lost > 0 or not cached else None
        miss = self.compare(plan, plan.previous).miss(cached, block)
        return Miss("evicted", "", miss.tokens) if miss and plan.cold else miss

    def difference(self, plan: Plan, miss: Miss | None) -> Difference | None:
        """None unless the miss comes from a change."""
        if plan.previous is None or miss is None or miss.cause == "evicted":
            return None
        return difference(plan.previous, plan.lineage, plan.tokens, miss.cause, self.encoder.decode)

    def compare(self, plan: Plan, earlier: Entry) -> Comparison:
        return compare(earlier, plan.lineage, plan.view, plan.tokens, images_in(plan.prompt.pieces))

    def record(self, plan: Plan, outcome: Outcome, lease_s: float = 0) -> None:
        """`lease_s` is how long the scheduler may keep a turn that has no breakpoint."""
        lineage, parent, meter = plan.lineage, plan.parent, self.ledger.meter
        self._written += len(plan.tokens) - outcome.cached + len(outcome.generated)
        added = lineage.history[parent.length if parent else 0 :]
        noted = set(plan.view.notes).difference(parent.view.notes if parent else ())
        size = sum(map(_size, added)) + 4 * sum(len(note.text) for note in noted)
        size += 0 if parent and plan.view.briefed is parent.view.briefed else 4 * len(plan.view.briefed.text)
        calls = [call.proof for call in outcome.reply.calls] if outcome.issued is None else outcome.issued
        entry = Entry(
            id=outcome.reply_id,
            tenant=lineage.turn.tenant,
            lease=plan.lease,
            conversation=plan.conversation,
            client_id=lineage.turn.conversation,
            session=lineage.turn.session,
            length=len(lineage.history),
            link=lineage.links[-1],
            tokens=len(plan.tokens),
            history=extend(parent.history if parent else None, added, meter, size),
            pieces=rechain(parent.pieces if parent else None, plan.prompt.pieces, meter),
            view=plan.view,
            view_before=plan.view_before,
            settled=plan.settled,
            reply=outcome.reply,
            generated=array("I", outcome.generated),
            finished=outcome.finished and not lineage.turn.prefill,
            ids=frozenset([outcome.reply_id, *calls]),
            vouched=lineage.vouched(parent) or lineage.vouched(plan.previous),
            rival=plan.rival,
            written=self._written,
            leased_until=self._clock().timestamp() + max([lease_s, *(ttl for _, ttl in plan.breakpoints)]),
            charge=Charge(
                meter, 4000 + _size(outcome.reply) + 4 * len(outcome.generated) + 8 * len(plan.view.notes)
            ),
        )
        self.ledger.add(entry, lineage)
        if plan.cut and plan.previous:
            self.ledger.forget_line(plan.previous, parent.length if parent else 0)


def _size(message: Message) -> int:
    texts = (
        message.text,
        message.reasoning,
        *message.urls,
        *(repr(call.arguments) for call in message.calls),
    )
    return 800 + sum(text.__sizeof__() for text in texts)
