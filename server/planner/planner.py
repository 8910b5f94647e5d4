"""Plans a turn, and records it once it is served. For one thread at a time."""

import secrets
import sys
from array import array
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import datetime

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner import briefing, roles
from warmline.server.planner.agents import Agents
from warmline.server.planner.edits import Difference, Edits
from warmline.server.planner.encoding import Encoder, Unplannable, flatten, images_in
from warmline.server.planner.kin import Kin
from warmline.server.planner.layout import Layouts
from warmline.server.planner.ledger import Entry, Ledger, Lineage
from warmline.server.planner.match import Match
from warmline.server.planner.memory import Charge, Meter, beginning, extend, rechain
from warmline.server.planner.miss import Comparison, compare, difference
from warmline.server.planner.plan import Limits, Outcome, Plan
from warmline.server.planner.probe import Traits, probe
from warmline.server.planner.prompt import Prompt, Prompter
from warmline.server.planner.renderer import Renderer
from warmline.server.planner.resumption import Draft
from warmline.server.planner.strategy import Resources, Strategy
from warmline.server.reply import Miss
from warmline.server.turn import Message, TooLong, Turn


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
        layouts = Layouts(self.traits, self._count)
        self._resources = Resources(
            self.traits, settings, can_mask, self.ledger, layouts, Agents(), self._count, self._is_cold
        )
        self._limits, self._clock = limits, clock
        self._written = Meter()  # tokens that the engine has computed

    def twin(self) -> "Planner":
        """Another for the same engine, which knows nothing of this one's turns."""
        known = self._resources
        twin = Planner(
            self._renderer,
            self._limits,
            known.settings,
            can_mask=known.can_mask,
            think_end=self._prompter.think_end,
            clock=self._clock,
            traits=self.traits,
        )
        twin._written = self._written
        return twin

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

        strategy = Strategy(self._resources, lineage, mask, self._clock(), not (counting or turn.aside))
        for draft, match in strategy.drafts():
            plan = self._plan(lineage, draft, strategy.kin, match, counting)
            if len(plan.tokens) < self._limits.context:
                return plan
        if not counting:
            raise TooLong(len(plan.tokens), self._limits.context - 1)
        return plan

    def cue(self, turn: Turn) -> str:
        """How the prompt of a turn with no plan ends, as far as its text alone can tell."""
        messages = roles.as_stock([replace(one, media=()) for one in turn.messages], self.traits)
        options = {**turn.template_options, "add_generation_prompt": not turn.prefill}
        return self._renderer.render(
            messages, turn.tools, options | {"continue_final_message": turn.prefill}, self._clock()
        )

    def _plan(self, lineage: Lineage, draft: Draft, kin: Kin, match: Match | None, counting: bool) -> Plan:
        turn, head, view = lineage.turn, lineage.head, draft.view
        parent, previous = kin.around(match)
        source = match.entry if match else parent
        if turn.prefix == "off":
            prompt = self._prompter.plain(lineage, view, counting)
        else:
            prompt = self._prompter.stable(lineage, view, source, draft.history, counting)
        changes = [*(note.change for note in view.notes), *draft.changes, *prompt.changes]
        if not changes and view.shown.text != head.text:  # in white space alone
            changes.append(Change(ChangeKind.FIRST_SPELLING_KEPT, head.where))
        if view.known.keys() - {tool.name for tool in head.tools}:
            changes.append(Change(ChangeKind.TOOL_KEPT_AND_MASKED, "tools"))
        if view.shown.toolset == head.toolset and repr(view.shown.tools) != repr(head.tools):
            changes.append(Change(ChangeKind.TOOL_ORDER_KEPT, "tools"))
        is_sure = bool(previous and self.ledger.is_only(lineage, previous))
        # A name leads a fork to its prompt, so a stranger must not get it.
        is_heir = previous and is_sure and (not previous.client_id or lineage.proves(previous))
        return Plan(
            tokens=flatten(prompt.pieces),
            conversation=turn.conversation
            or (previous.conversation if previous and is_heir else turn.new_id),
            changes=tuple(dict.fromkeys(changes)),
            breakpoints=tuple(
                (self._offset(prompt, lineage, point.message), point.ttl_s) for point in turn.breakpoints
            ),
            lease=secrets.token_hex(8),
            lineage=lineage,
            prompt=prompt,
            view=view,
            view_before=draft.view_before,
            settled=draft.settled,
            parent=parent,
            previous=previous,
            cold=match is None and parent is not None and self._is_cold(parent),
            history=draft.history,
            source=source,
            is_sure=is_sure,
            checkpoints=tuple(
                self.encoder.offset(prompt.pieces, span.start)
                for at, note in enumerate(view.notes)
                if note.change.kind == ChangeKind.TEXT_FLOATED and at >= len(draft.view_before.notes)
                if (span := prompt.spans.get(("note", at)))
            ),
        )

    def head_tokens(self, plan: Plan) -> int:
        """0 if the head's end can't be found."""
        return self._offset(plan.prompt, plan.lineage, -1) if plan.prompt.spans else 0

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

    def _is_cold(self, entry: Entry) -> bool:
        """The engine has filled its whole cache since, and no lease protects the entry."""
        flushed = self._limits.cache is not None and self._written.used - entry.written > self._limits.cache
        return flushed and self._clock().timestamp() > entry.leased_until

    def _count(self, text: str) -> int:
        return len(self.encoder.tokens(text))

    def miss(self, plan: Plan, cached: int) -> Miss | None:
        block = self._limits.block
        if plan.previous is None:
            lost = (len(plan.tokens) - 1) // block * block - cached
            return Miss("cold", "", len(plan.tokens) - cached) if lost > 0 or not cached else None
        comparison = self.compare(plan, plan.previous)
        miss = comparison.miss(cached, block)
        if miss and miss.cause != "evicted" and (known := self._known_tokens(plan)) < comparison.reusable:
            miss = replace(comparison, reusable=max(known, comparison.shared)).miss(cached, block)
        return Miss("evicted", "", miss.tokens) if miss and plan.cold else miss

    def _known_tokens(self, plan: Plan) -> int:
        """Those that precede the turn's new messages, which count even in a prompt that has grown shorter."""
        assert plan.previous
        lineage, earlier = plan.lineage, Edits(plan.previous, plan.lineage).sent
        known = {message.identity for message in earlier}
        at = len(lineage.history)
        while at and (last := lineage.history[at - 1]).role != "assistant" and last.identity not in known:
            at -= 1
        if at == len(lineage.history):
            return len(plan.tokens)
        span = plan.prompt.spans.get(("history", at))
        return self.encoder.offset(plan.prompt.pieces, span.start) if span else len(plan.tokens)

    def difference(self, plan: Plan, miss: Miss | None) -> Difference | None:
        """None unless the miss comes from a change, and the earlier turn can be no other conversation's."""
        if plan.previous is None or miss is None or miss.cause == "evicted" or not plan.is_sure:
            return None
        return difference(
            plan.previous, plan.lineage, plan.tokens, miss.cause, self.encoder.decode, plan.history
        )

    def compare(self, plan: Plan, earlier: Entry) -> Comparison:
        return compare(
            earlier, plan.lineage, plan.view, plan.tokens, images_in(plan.prompt.pieces), plan.history
        )

    def record(self, plan: Plan, outcome: Outcome, lease_s: float = 0) -> None:
        """`lease_s` is how long the scheduler may keep a turn that has no breakpoint."""
        lineage, parent, meter = plan.lineage, plan.parent, self.ledger.meter
        self._prompter.forget_latest()
        self._written.used += len(plan.tokens) - outcome.cached + len(outcome.generated)
        history, source = plan.history or lineage.history, plan.source or parent
        shared, length = beginning(source.history if source else None, history)
        added, was_sent = history[length:], source.sent if source else {}
        sent = {
            at: was_sent[at] if was_sent.get(at) == new else new
            for at, (old, new) in enumerate(zip(history, lineage.history, strict=True))
            if old is not new and old.identity != new.identity
        }
        noted = set(plan.view.notes).difference(parent.view.notes if parent else ())
        size = sum(map(_size, [*added, *(one for at, one in sent.items() if was_sent.get(at) is not one)]))
        size += 100 * len(sent) + 4 * sum(len(note.text) for note in noted)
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
            history=extend(shared, added, meter, size),
            pieces=rechain(source.pieces if source else None, plan.prompt.pieces, meter),
            view=plan.view,
            view_before=plan.view_before,
            settled=plan.settled,
            reply=outcome.reply,
            generated=array("I", outcome.generated),
            finished=outcome.finished and not lineage.turn.prefill,
            ids=frozenset([outcome.reply_id, *calls]),
            vouched=lineage.vouched(parent) or lineage.vouched(plan.previous),
            sent=sent,
            head=lineage.head,
            rival=plan.rival,
            written=self._written.used,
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
