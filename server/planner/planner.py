"""Plans a turn from its parent and the allowed rewrites, and records it once it is served."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import pairwise

from warmline.server.changes import Change, ChangeKind
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.memory import Charge, Meter, beginning, extend, rechain, unchain
from warmline.server.planner import briefing
from warmline.server.planner.agents import Agents
from warmline.server.planner.draft import Draft, Drafter
from warmline.server.planner.history_diff import HEAD
from warmline.server.planner.ledger import Anchors, Entry, Ledger, Opening, Written, beginning_of
from warmline.server.planner.miss import miss_of
from warmline.server.planner.notes import NoteWriter
from warmline.server.planner.plan import Limits, Plan
from warmline.server.planner.request import Request
from warmline.server.planner.rewrites import ALL, NONE, Rewrite, Rewrites
from warmline.server.planner.stock import StockPrompt, stock_prompt
from warmline.server.planner.view import View
from warmline.server.rendering import roles
from warmline.server.rendering.encoding import Encoder, Unplannable, flatten
from warmline.server.rendering.probe import Traits, probe
from warmline.server.rendering.prompt import Earlier, Generated, Prompt, Prompter
from warmline.server.rendering.renderer import Renderer
from warmline.server.rendering.script import Script
from warmline.server.reply import Miss
from warmline.server.turn import Json, Message, RequestError, TooLong, Turn, last_question

_OPENING = 16  # tokens


class Planner:
    """The maker of one tenant's plans, and the keeper of its ledger. It is safe for several threads."""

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
        self.traits, self.settings, self.can_mask = traits or probe(template, stops), settings, can_mask
        self.ledger = Ledger(settings.ledger_mb << 20)
        self.encoder = Encoder(template.codec, self.traits, self.ledger.meter)
        self._prompter = Prompter(template, self.traits, self.encoder, limits.context - 1, think_end)
        self.agents = Agents(self.encoder.count, self.traits.tools == "after the system text")
        self._limits, self._clock = limits, clock
        self._computed = Meter()  # tokens, by the engine

    def twin(self) -> "Planner":
        """Another for the same engine, which knows nothing of this one's turns."""
        twin = Planner(
            self._prompter.template,
            self._limits,
            self.settings,
            can_mask=self.can_mask,
            think_end=self._prompter.think_end,
            clock=self._clock,
            traits=self.traits,
        )
        twin._computed = self._computed
        return twin

    def plan(self, turn: Turn, mask: Mask, measured: Rewrites = NONE, *, counting: bool = False) -> Plan:
        """`measured` is what `auto` allows. While `counting`, nothing is learned and any length will do."""
        request = self._request(turn, mask, measured)
        parent, previous = (
            entry if (entry := self.ledger.get(one)) and entry.scope == request.scope else None
            for one in (turn.conversation.parent, turn.conversation.previous)
        )
        drafter = self._drafter(request, learns=not (counting or turn.aside))
        is_cold = parent is not None and self._is_cold(parent)
        if parent and (is_cold or turn.prefix == "off"):
            draft = drafter.afresh(parent, parent.view.places)
        else:
            draft = drafter.draft(parent)
        prompt = self._prompt(request, draft, parent, counting)
        tokens = flatten(prompt.pieces)
        if draft.kept != HEAD and len(tokens) >= self._limits.context:  # notes take room
            draft = drafter.afresh(parent, draft.view.places)
            prompt = self._prompt(request, draft, parent, counting)
            tokens = flatten(prompt.pieces)
        if len(tokens) >= self._limits.context and not counting:
            raise TooLong(len(tokens), self._limits.context - 1)
        anchors, checkpoints = self._checkpoints(request, draft, prompt, parent, len(tokens))
        return Plan(
            tokens=tokens,
            changes=tuple(dict.fromkeys([*_changes(request, draft), *prompt.changes])),
            breakpoints=tuple(
                (self._offset(prompt, request.turn, draft.view, one.message), one.ttl_s)
                for one in request.turn.breakpoints
            ),
            checkpoints=checkpoints,
            anchors=anchors,
            request=request,
            draft=draft,
            prompt=prompt,
            parent=parent,
            previous=previous,
            cold=is_cold,
        )

    def _checkpoints(
        self, request: Request, draft: Draft, prompt: Prompt, parent: Entry | None, tokens: int
    ) -> tuple[Anchors, tuple[int, ...]]:
        """The next turn differs from before floating text, or else at the earliest from the reply's cue."""
        if not (self._limits.has_states and prompt.pieces):
            return Anchors(), ()
        anchors, cue = parent.anchors if parent else Anchors(), tokens - len(prompt.pieces[-1].tokens)
        if not (parent and draft.view.shown is parent.view.shown):
            anchors = Anchors(head=self._offset(prompt, request.turn, draft.view, -1))
        floated = [
            self.encoder.offset(prompt.pieces, span.start)
            for at, note in enumerate(draft.view.notes)
            if note.change.kind == ChangeKind.TEXT_FLOATED and not (parent and note in parent.view.notes)
            if (span := prompt.span(("note", at)))
        ]
        # A span begins after the tokens that open its message, which the next prompt may not have there.
        ends = [start - _OPENING for start in floated] or [cue]
        if (
            self.traits.reasoning == "dropped at a new user message"
            and request.turn.messages[-1].role == "user"
        ):
            anchors = replace(anchors, loop=min(ends))
        return anchors, tuple(one for one in (anchors.head, anchors.loop, *ends) if one > 0)

    def _request(self, turn: Turn, mask: Mask, measured: Rewrites) -> Request:
        if turn.prefix != "off" and not self.traits.takes_notes:
            turn = replace(turn, prefix="exact")
        turn = turn if turn.prefix in ("auto", "stable") else briefing.inlined(turn)
        unread = [
            one for one in turn.history if one.media and not all(url in turn.images for url in one.urls)
        ]
        if unread := [one for one in turn.head if one.media] + unread:
            raise Unplannable(unread[0].where)
        shown = self.traits.tools != "not shown"
        tools = tuple(tool for tool in turn.tools if shown and not tool.deferred)
        head = self.ledger.head(roles.fitted_head(turn.head, self.traits), tools)
        rewrites = {"auto": measured, "stable": ALL}.get(turn.prefix, NONE)
        return Request(turn, head, mask, self._possible(rewrites), self.settings, self._clock())

    def _possible(self, rewrites: Rewrites) -> Rewrites:
        return rewrites if self.can_mask else replace(rewrites, on=rewrites.on - {Rewrite.TOOL_MASKED})

    def _drafter(self, request: Request, learns: bool) -> Drafter:
        dates = tuple(map(request.now.strftime, self.traits.dates))
        writer = NoteWriter(request, self.encoder.count)
        return Drafter(request, writer, self.ledger, self.agents, dates, learns)

    def _prompt(self, request: Request, draft: Draft, parent: Entry | None, counting: bool) -> Prompt:
        turn, view, options = request.turn, draft.view, _options(request.turn)
        if turn.prefix == "off":
            script = Script(turn.head, turn.history, (), request.head.tools, options, view.born)
            return self._prompter.plain(turn, script, counting)
        switch, history = self._keeping_reasoning(turn, draft.history)
        script = Script(view.shown.system, history, view.notes, view.shown.tools, options | switch, view.born)
        reply = None
        if parent and (written := parent.reply(turn.history)).is_whole:
            returned = [one.meaning for one in turn.history[parent.length : parent.length + 1]]
            reply = (
                Generated(parent.length, written.tokens[:-1]) if written.message.meaning in returned else None
            )
        earlier = Earlier(unchain(parent.pieces), defused=parent.defused) if parent else Earlier([])
        if parent and draft.kept == parent.length and history is draft.history:
            was = parent.view
            if (was.shown, was.born, parent.options) == (view.shown, view.born, repr(script.options)):
                earlier = earlier._replace(
                    script=replace(script, history=history[: draft.kept], notes=was.notes)
                )
        prompt = self._prompter.continued(turn, script, earlier, reply, counting)
        return replace(
            prompt, changes=[*(Change(ChangeKind.REASONING_KEPT, key) for key in switch), *prompt.changes]
        )

    def _keeping_reasoning(
        self, turn: Turn, history: tuple[Message, ...]
    ) -> tuple[dict[str, bool], tuple[Message, ...]]:
        """The template's switch, if it is to be set, and the history to render with it."""
        switch = {
            key: on for key, on in self.traits.reasoning_switch.items() if key not in turn.template_options
        }
        if not switch:
            return {}, history
        asked = last_question(history)
        if turn.prefix == "stable":  # in a loop, some templates write a thought's tags even with none in them
            has_empty = self.traits.shows_empty_thoughts and any(one.calls for one in history[:asked])
            return switch if has_empty or any(one.reasoning for one in history) else {}, history
        # A steering message that the template takes only as a user's would drop the thought that it stops.
        if self.traits.later_system or not any(
            reply.role == "assistant" and one.change == ChangeKind.STEERED
            for reply, one in pairwise(history[asked:])
        ):
            return {}, history
        return switch, (*(replace(one, reasoning="") for one in history[:asked]), *history[asked:])

    def cue(self, turn: Turn) -> str:
        """How the prompt of a turn with no plan ends, as far as its text alone can tell."""
        messages = roles.as_stock([replace(one, media=()) for one in turn.messages], self.traits)
        return self._prompter.template.render(messages, turn.tools, _options(turn), self._clock())

    def head_tokens(self, plan: Plan) -> int:
        """0 if the head's end can't be found."""
        tokens = self._offset(plan.prompt, plan.request.turn, plan.view, -1)
        return tokens if tokens < len(plan.tokens) else 0

    def _offset(self, prompt: Prompt, turn: Turn, view: View, index: int) -> int:
        """The tokens through a message: to the end of its text, or else to where the next text begins.

        A template interleaves the head's parts, so a breakpoint anywhere in the head keeps all of it.
        """
        index -= len(turn.head)
        own = turn.history[index] if index >= 0 else None
        if own and not (own.calls or own.media) and (span := prompt.span(("history", index))):
            return self.encoder.offset(prompt.pieces, span.end)
        later = (prompt.span(("history", at)) for at in range(max(index + 1, 0), len(turn.history)))
        is_first = not own and view.notes and view.notes[0].position <= 1
        spans = next(filter(None, later), None), prompt.span(("note", 0)) if is_first else None
        starts = [span.start for span in spans if span]
        return self.encoder.offset(prompt.pieces, min(starts, default=sys.maxsize))

    def _is_cold(self, entry: Entry) -> bool:
        """The engine has filled its whole cache since, and no lease protects the entry."""
        cache, since = self._limits.cache, self._computed.used - entry.computed
        return cache is not None and since > cache and self._clock().timestamp() > entry.leased_until

    def as_stock(self, plan: Plan) -> StockPrompt:
        try:
            return stock_prompt(plan, self._prompter)
        except RequestError:  # stock would have refused it
            return StockPrompt(plan.tokens, plan.tokens)

    def miss(self, plan: Plan, cached: int) -> Miss | None:
        miss = miss_of(plan, cached, self._limits.block, self.encoder)
        if miss and miss.cause != "evicted" and plan.request.turn.prefix in ("exact", "auto"):
            return replace(miss, saved_by=self._savers(plan))
        return miss

    def _savers(self, plan: Plan) -> tuple[Rewrite, ...]:
        """The fewest rewrites that are off, and would have kept the cache or let the changed text float."""
        request, parent = plan.request, plan.parent
        if parent is None or not self.traits.takes_notes:
            return (Rewrite.HEAD_MOVED,) if plan.draft.would_move else ()

        def effect(on: Collection[Rewrite]) -> int:
            drafter = self._drafter(replace(request, rewrites=self._possible(Rewrites(frozenset(on)))), False)
            draft = drafter.resumed(diff := drafter.diff(parent, parent.view.places))
            kept = draft.kept if draft else HEAD
            return 2 if kept == parent.length else int(any(diff.places(kept)))

        needed, best = set(Rewrite), effect(ALL.on)
        for rewrite in Rewrite:
            if rewrite not in request.rewrites and effect(needed - {rewrite}) == best:
                needed.remove(rewrite)
        return tuple(sorted(needed - request.rewrites.on))

    def record(
        self,
        plan: Plan,
        lease: str,
        reply_id: str,
        replies: Sequence[Written],
        cached: int,
        lease_s: float = 0,
        opening: Opening | None = None,
    ) -> None:
        """`lease_s` is how long the scheduler may keep a turn that has no breakpoint."""
        turn, view, parent, meter = plan.request.turn, plan.view, plan.parent, self.ledger.meter
        self._prompter.forget_latest()
        generated = sum(len(one.tokens) for one in replies)
        self._computed.used += len(plan.tokens) - cached + generated
        history, was_sent = plan.draft.history, parent.sent if parent else {}
        shared, length = beginning(parent.history if parent else None, history)
        sent = {
            at: was_sent[at] if was_sent.get(at) == new else new
            for at, (old, new) in enumerate(zip(history, turn.history, strict=True))
            if old is not new and old.identity != new.identity
        }
        held = [*history[length:], *(one for at, one in sent.items() if was_sent.get(at) is not one)]
        noted = set(view.notes).difference(parent.view.notes if parent else ())
        size = sum(one.size for one in held) + 100 * len(sent) + 4 * sum(len(note.text) for note in noted)
        size += 0 if parent and view.briefed is parent.view.briefed else 4 * len(view.briefed.text)
        own = (
            4000
            + len(plan.prompt.options)
            + sum(one.message.size for one in replies)
            + 4 * generated
            + 8 * len(view.notes)
        )
        own += 8 * len(opening.pieces) if opening else 0
        entry = Entry(
            reply_id=reply_id,
            conversation=turn.conversation.id,
            scope=plan.request.scope,
            length=len(history),
            tokens=len(plan.tokens),
            history=extend(shared, history[length:], meter, size),
            pieces=rechain(parent.pieces if parent else None, plan.prompt.pieces, meter),
            view=view,
            head=plan.request.head,
            beginnings=_beginnings(parent, beginning_of(view.shown.system, history)),
            sent=sent,
            replies=tuple(replies),
            computed=self._computed.used,
            leased_until=self._clock().timestamp() + max([lease_s, *(ttl for _, ttl in plan.breakpoints)]),
            anchors=plan.anchors,
            options=plan.prompt.options,
            opening=opening,
            defused=plan.prompt.defused,
            charge=Charge(meter, own),
        )
        self.ledger.add(lease, entry)


def _beginnings(parent: Entry | None, own: int) -> tuple[int, ...]:
    earlier = [one for one in (parent.beginnings if parent else ()) if one != own]
    return (*earlier[-8:], own)


def _options(turn: Turn) -> Json:
    prefill = {"add_generation_prompt": False, "continue_final_message": True}
    return {**turn.template_options, **(prefill if turn.prefill else {})}


def _changes(request: Request, draft: Draft) -> Iterator[Change]:
    """All in which the draft differs from the request."""
    view, head = draft.view, request.head
    yield from (note.change for note in view.notes)
    yield from (Change(ChangeKind.OLD_TEXT_KEPT, request.history[at].where) for at in [*view.messages][-1:])
    pairs = zip(reversed(draft.history), reversed(request.history), strict=True)
    is_told = view.messages or False in view.floating  # why a user's message differs
    different = (new for old, new in pairs if old is not new and old.spelling != new.spelling)
    if where := next((one.where for one in different if not (one.may_change and is_told)), ""):
        yield Change(ChangeKind.FIRST_SPELLING_KEPT, where)
    if not view.notes and view.shown.text != head.text:  # in white space alone
        yield Change(ChangeKind.FIRST_SPELLING_KEPT, head.where)
    if view.known.keys() - {tool.name for tool in head.tools}:
        yield Change(ChangeKind.TOOL_KEPT_AND_MASKED, "tools")
    if (
        view.shown is not head
        and view.shown.toolset == head.toolset
        and repr(view.shown.tools) != repr(head.tools)
    ):
        yield Change(ChangeKind.TOOL_ORDER_KEPT, "tools")
