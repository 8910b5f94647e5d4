"""The ways to render a turn, from the one that keeps most of the cache to the one that keeps none."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from rapidfuzz.distance import Prefix

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import Mask
from warmline.server.planner import briefing, notes
from warmline.server.planner.agents import Agents
from warmline.server.planner.floating import Lifted, lift
from warmline.server.planner.kin import Kin, kin_of
from warmline.server.planner.layout import Layout, Layouts
from warmline.server.planner.ledger import Entry, Ledger, Lineage
from warmline.server.planner.match import Match
from warmline.server.planner.places import Place
from warmline.server.planner.probe import Traits
from warmline.server.planner.resumption import Draft, Drafter, spliced
from warmline.server.planner.view import Head, Note, View
from warmline.server.turn import Message, Tool


@dataclass(frozen=True)
class Resources:
    """What a planner knows, and keeps from turn to turn."""

    traits: Traits
    settings: PlannerSettings
    can_mask: bool
    ledger: Ledger
    layouts: Layouts
    agents: Agents
    count: Callable[[str], int]
    is_cold: Callable[[Entry], bool]


@dataclass(frozen=True)
class Strategy:
    """One request's drafts. `drafts` shows their order."""

    known: Resources
    lineage: Lineage
    mask: Mask
    now: datetime
    learns: bool

    @cached_property
    def kin(self) -> Kin:
        return kin_of(self.known.ledger, self.lineage, self._match)

    def drafts(self) -> Iterator[tuple[Draft, Match | None]]:
        """Each with the turn that it was made from. The next is only needed if one is too long."""
        latest, own = ([*filter(self._is_usable, found)] for found in (self.kin.latest, self.kin.own))

        # 1. Nothing has to go but floating text.
        for match in latest:
            if match.kept == match.entry.length and (draft := self._resumed(match, may_step_back=False)):
                if _keeps_changing(draft):
                    self._learn(match, only_withdrawn=False, were_noted=True)
                yield draft, match

        # 2. Something has to go, and all before it stays. If it is a client's state, it floats from now on.
        if own:
            # To lift what a note can serve would cost all that follows it.
            places = self._learn(own[0], only_withdrawn=own[0].is_proven)
            places |= self._agents_places if places and not own[0].is_proven else frozenset()
            matches = [self._match(match.entry, places) for match in own]
            resumed = [(one, match) for match in matches if (one := self._resumed(match, may_step_back=True))]
            if resumed:
                yield max(resumed, key=lambda pair: pair[0].settled)
            elif draft := self._spliced(matches[0]):
                yield draft, matches[0]

        # 3. A new head.
        yield self._afresh(own[0] if own else None), None

    def _resumed(self, match: Match, may_step_back: bool) -> Draft | None:
        return self._drafter(match.lifted).resumed(match, may_step_back)

    def _spliced(self, match: Match) -> Draft | None:
        """The old head as far as it still holds, with notes, and from there on the new."""
        drafter, base = self._drafter(match.lifted), match.entry.view.rewound(-1)
        system = spliced(base.told.system, drafter.head.system, match.gone() if match.is_proven else None)
        is_same, tools = system == base.told.system, drafter.head.tools
        if not self._is_stable or (is_same and match.entry.view.told.toolset == drafter.head.toolset):
            return None
        is_ahead = is_same or self.known.traits.tools == "before the system text"
        left = tuple(tool for tool in base.told.tools if tool.meaning in drafter.head.toolset)
        for told in (self._head(system, one) for one in ([base.told.tools, left] if is_ahead else [tools])):
            view = replace(self._view(_like(base, told), told), born=base.born, dates=base.dates)
            draft = drafter.opened(view, match.is_proven)
            if draft and draft.view.note_tokens <= self.known.settings.note_tokens:
                return draft
        return None

    def _afresh(self, match: Match | None) -> Draft:
        places = self._learn(match, only_withdrawn=False) | match.entry.view.places if match else frozenset()
        drafter = self._drafter(self._lift(places | self._agents_places))
        head, is_new = drafter.head, self.lineage.is_new
        if not self._is_stable:
            layout = Layout(head.system, head.tools)
        elif match and (match.is_proven or not is_new):
            layout = _like(match.entry.view.rewound(-1), head)
        else:
            layout = self.known.layouts.arrange(self._tenant, head.system, head.tools, self.learns and is_new)
        draft = drafter.opened(self._view(layout, head))
        assert draft
        return draft

    def _is_usable(self, match: Match) -> bool:
        """A new conversation takes nothing over from one that was laid out before its agent was known."""
        if self.lineage.turn.prefix == "off" or self.known.is_cold(match.entry):
            return False
        if not self.lineage.is_new or self.lineage.proves(match.entry):
            return True
        return match.is_exact and self._agents_places <= match.entry.view.places

    def _learn(self, match: Match, only_withdrawn: bool, were_noted: bool = False) -> frozenset[Place]:
        places = frozenset(match.places(only_withdrawn) if self._is_stable else ())
        if places and self.learns:
            self.known.agents.learn(self._tenant, self.lineage.head, places, were_noted)
        return places

    @cached_property
    def _agents_places(self) -> frozenset[Place]:
        """In a tool loop floating costs an exchange at each change, so with a header notes go on serving."""
        if not self._is_stable:
            return frozenset()
        head, has_header = self.lineage.head, bool(self.lineage.turn.session)
        return self.known.agents.places(self._tenant, head, with_noted=not (has_header and head.tools))

    def _match(self, entry: Entry, more: Collection[Place] = ()) -> Match:
        return Match(self.lineage, entry, self._lift(entry.view.places.union(more)))

    def _lift(self, places: frozenset[Place]) -> Lifted:
        patterns = [*self.known.settings.volatile, *self.lineage.turn.volatile] if self._is_stable else []
        return lift(self.lineage.head.system, self.lineage.history, places, patterns)

    def _drafter(self, lifted: Lifted) -> Drafter:
        known, head = self.known, self.lineage.head
        head = self._head(lifted.system, head.tools) if lifted.from_head.text else head
        return Drafter(
            self.lineage, lifted, head, self.mask, known.settings, known.can_mask, self._dates, known.count
        )

    def _view(self, layout: Layout, told: Head) -> View:
        moved = Note(0, notes.moved_note(layout.moved), Change(ChangeKind.VARYING_PART_MOVED, told.where), 0)
        view = View(
            shown=self._head(layout.system, layout.tools),
            told=told,
            known={tool.name: tool for tool in layout.tools},
            allowed=frozenset(tool.name for tool in told.tools),
            born=self.now,
            dates=self._dates,
            notes=(moved,) if layout.moved else (),
            moved=layout.spans,
        )
        return briefing.opened(view, self.lineage.turn.briefing)

    def _head(self, system: tuple[Message, ...], tools: tuple[Tool, ...]) -> Head:
        return self.known.ledger.head(self._tenant, system, tools)

    @property
    def _dates(self) -> tuple[str, ...]:
        return tuple(map(self.now.strftime, self.known.traits.dates))

    @property
    def _tenant(self) -> str:
        return self.lineage.turn.tenant

    @property
    def _is_stable(self) -> bool:
        return self.lineage.turn.prefix == "stable"


def _keeps_changing(draft: Draft) -> bool:
    """Whether a note has replaced text for the second time, or the fourth, and so on: learning takes time."""
    changes = [note.change for note in draft.view.notes if note.change.kind == ChangeKind.VALUE_APPENDED]
    new = (note.change for note in draft.view.notes[len(draft.view_before.notes) :])
    return any((count := changes.count(change)) > 1 and count.bit_count() == 1 for change in new)


def _like(base: View, head: Head) -> Layout:
    """A head laid out as an earlier one was, for as long as the two are the same."""
    same = Prefix.similarity(*(one.system[0].text if one.system else "" for one in (base.told, head)))
    kept = [tool for tool in base.shown.tools if tool.meaning in head.toolset]
    tools = (*kept, *(tool for tool in head.tools if tool.meaning not in base.shown.toolset))
    return Layout.without(head.system, tools, [span for span in base.moved if span.stop <= same])
