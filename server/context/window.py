"""One request's history as the model will see it, and the decisions that keep it within its budget."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from warmline.kernels.lazy import cached_property
from warmline.server.changes import Change, ChangeKind
from warmline.server.context import interjections, offer, recitation, thinking, variation
from warmline.server.context.budget import Budget
from warmline.server.context.compaction import Compactor, Cut
from warmline.server.context.journal import Journal
from warmline.server.context.mentions import Mentions
from warmline.server.context.summary import Summariser, read_sections
from warmline.server.context.tools import ServerTools, references
from warmline.server.database import StoreError
from warmline.server.masking.policy import NO_CALLS, Mask
from warmline.server.rendering.results import paired
from warmline.server.reply import Cleared, Tally
from warmline.server.turn import Conversation, Message, RequestError, Role, TooLong, Turn

logger = logging.getLogger("vllm.warmline")


@dataclass(frozen=True)
class Measured:
    """The size of a window as a prompt."""

    tokens: int
    cold: bool = False  # the cache has lost the conversation's history


@dataclass(frozen=True)
class Question:
    """A request for a summary of `cut`'s first `boundary` messages."""

    turn: Turn
    mask: Mask
    summariser: Summariser
    cut: Cut
    boundary: int


class Window:
    """One request's history as the model sees it, with the cuts made so far.

    Its methods block, and are for the store's threads. No reference is shown before its text is stored.
    """

    def __init__(
        self,
        turn: Turn,
        mask: Mask,
        budget: Budget,
        tools: ServerTools,
        measure: Callable[[Turn, Mask], Measured],
        counting: bool = False,
    ) -> None:
        """When only `counting` tokens, nothing is stored or summarised."""
        self._cuts = budget.reduces or bool(references(turn.history))
        self._ours = {tool.name for tool in tools.offered(self._cuts)}
        if taken := self._ours.intersection(tool.name for tool in turn.tools):
            raise RequestError(
                f"the tool name {min(taken)!r} is one of the server's own in this request", "tools"
            )
        self._turn, self._mask, self.budget, self.tools = turn, mask, budget, tools
        self._store, self._sizes, self._measure, self._counting = tools.store, tools.sizes, measure, counting
        self._compactor = Compactor(budget, tools.sizes)
        self._steps, self.problems, self.notices = 0, list[Change](), list[Change]()
        self._holds_reply = False  # a part of this request's own, which the client won't send back as it is
        self._mentions_files = False
        self._summary_is_owed = bool(budget.summarising and budget.summarising.now)
        self.was_cut = False  # since the model last ran, and in a part that it had seen
        self.handed_over: tuple[Message, ...] = ()  # a history for the client to send from now on
        self.messages, self.queue = turn.history, turn.queue

    @property
    def is_plain(self) -> bool:
        """It has nothing to store, look up or count, so no method but `recall` blocks."""
        extras = self.tools.workspace, self._ours, self._turn.edits.thinking_turns
        return not (self._cuts or self._holds_reply or any(extras))

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._store, self._turn, self._cuts)

    def recall(self) -> None:
        """Replays what earlier requests cut and added, and prepares the messages that are new."""
        known, covered = tuple[Message, ...](), 0
        try:
            known, covered = self._journal.load()
            if roots := [*filter(None, [self._journal.reference]), *references(self._turn.history)]:
                self._store.renew(self._turn.tenant, roots)
        except StoreError as error:
            logger.warning("Earlier cuts were not read or renewed: %s", error)
        settings, history = self.budget.settings, self._turn.history
        history = tuple(variation.varied(history)) if settings.vary else history
        new = history[covered:]
        if settings.recite_every:
            steered = interjections.latest(known)
            new = tuple(recitation.recited(history, covered, settings.recite_every, steered))
        self.messages = interjections.joined(known, self._with_files(new))

    def _with_files(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.tools.workspace is None:
            return messages
        mentions = Mentions(self.tools.workspace, self._sizes, self.budget.window)
        messages = mentions.expanded(messages)
        self._mentions_files |= bool(mentions.seen)
        self._turn = replace(self._turn, changes=(*self._turn.changes, *mentions.changes))
        return messages

    def shown(self, messages: Sequence[Message] | None = None) -> tuple[Turn, Mask]:
        """What the planner gets."""
        turn, tools = self._turn, self.tools
        messages = self.messages if messages is None else messages
        is_stored = bool(references(messages))
        # A request with no tools, as for a title, gets ours only once it has something to look up.
        is_agent = turn.tools or (is_stored and not any(message.calls for message in turn.history))
        offered = tools.offered(self._cuts and bool(is_agent) and (is_stored or self.budget.offers_tools))
        may_step = self._steps < tools.max_steps
        usable = [tool for tool in tools.offered(is_stored) if may_step and tool in offered]
        turn = offer.with_window(turn, thinking.cleared(messages, turn.edits.thinking_turns, self._sizes))
        return offer.with_tools(paired(turn), self._mask, offered, usable)

    def fit(self) -> Question | None:
        """Cuts what is due. If that takes a summary, pass the model's answer to `summarise` and ask again."""
        if not self.budget.reduces:
            return None
        try:
            return self._fit()
        except StoreError as error:
            self._report(error)
            if self._summary_is_owed or self._size(self.messages) > self.budget.longest:
                raise RequestError(f"the prompt can't be reduced, since {error}", status=507) from None
            return None

    def _fit(self) -> Question | None:
        budget, compactor = self.budget, self._compactor
        self._adopt(compactor.oversized(self.messages, budget.settings.result_tokens))
        measured = self._measured(self.messages)
        tokens = measured.tokens
        if tokens > budget.compact_at and budget.clearing:  # one result must leave room for the next
            self._adopt(compactor.oversized(self.messages, max((budget.ceiling - self._head) * 2 // 3, 0)))
            tokens = self._size(self.messages)

        cut, after, is_enough = Cut(self.messages), tokens, True
        if budget.clearing and compactor.is_due(self.messages, tokens, measured.cold):
            cut = compactor.deep(self.messages, tokens, self._head)
            after = self._size(cut.messages)
            is_enough = tokens - after >= budget.clearing.at_least
        is_stuck = not is_enough and tokens > budget.compact_at and not budget.hands_over
        if self._summary_is_owed or is_stuck or after > budget.summarise_at:
            # Uncut, the window is in the cache, unless it never fitted.
            fitted = self._sizes.total(_answered(self.messages)) + self._head <= budget.window
            if question := self._question(Cut(self.messages) if fitted else cut):
                return question
        if is_enough or tokens > budget.ceiling:
            self._adopt(cut)
            tokens = after
        if tokens > (budget.window if self.problems else budget.ceiling):
            self._squeeze(tokens)
        return None

    def _squeeze(self, tokens: int) -> None:
        self._adopt(self._compactor.largest(self.messages, tokens - self.budget.ceiling))
        tokens = self._size(self.messages)
        limit = self.budget.longest if self.problems else self.budget.window
        if tokens > limit and not self._counting:
            raise TooLong(tokens, limit)

    def _question(self, cut: Cut) -> Question | None:
        """None if summaries are off, have failed in this request, or would free too little."""
        asked, messages, is_owed = self.budget.summarising, cut.messages, self._summary_is_owed
        if asked is None or self._counting or self.problems:
            return None
        scale = min(self.budget.summarise_at, self._size(messages)) if is_owed else self.budget.summarise_at
        summariser = Summariser(scale, self._sizes)
        longest = self.budget.window - summariser.most_tokens
        boundaries = summariser.boundaries(messages, longest - self._head)
        for boundary in boundaries or ([len(messages)] if is_owed else []):
            if not (is_owed or summariser.is_worthwhile(messages, boundary)):
                return None
            turn, _ = self.shown([*messages[:boundary], summariser.question(asked.instructions)])
            if (tokens := self._measure(summariser.request(turn, 1), NO_CALLS).tokens) <= longest:
                turn = summariser.request(turn, self.budget.longest - tokens)
                return Question(turn, NO_CALLS, summariser, cut, boundary)
        if is_owed:
            raise TooLong(self._size(messages), longest)
        return None

    def summarise(self, question: Question, answer: str) -> None:
        """If the answer is no summary, or the store fails, nothing is cut."""
        if (sections := read_sections(answer)) is None:
            self.problems.append(Change(ChangeKind.SUMMARY_FAILED, "the model gave no whole summary"))
            return
        cut = question.summariser.cut(question.cut.messages, question.boundary, sections)
        try:
            self._adopt(replace(cut, texts=(*question.cut.texts, *cut.texts)))
            self._summary_is_owed = False
            if self.budget.hands_over and not self._holds_reply:
                handed = replace(self._turn, messages=(*self._turn.head, *self.messages))
                journal = Journal(self._store, handed, cuts=True)
                journal.save(self.messages, ())
                self._journal, self.handed_over = journal, self.messages
        except StoreError as error:
            self._report(error)

    def step(self, reply: Message, answered: Sequence[Message] = ()) -> bool:
        """Adds a reply and runs its calls to our tools, unless `answered`. True if the model is to go on."""
        ours = [call for call in reply.calls if self.is_ours(call.name)]
        theirs = [call for call in reply.calls if not self.is_ours(call.name)]
        # Templates pair calls with results by their order, and the client's results come later.
        change = ChangeKind.SERVER_STEP if ours else ""
        reply = replace(reply, calls=(*ours, *theirs), change=change, where="reply")
        known = {result.call_id: result for result in answered}
        results = [known.get(call.id) or self.tools.run(call, self.messages) for call in ours]
        self.messages += (reply, *results)
        self._steps, self.was_cut = self._steps + bool(ours), False
        self._holds_reply |= bool(ours)
        return bool(ours) and not theirs and self._steps <= self.tools.max_steps

    def follow(self, conversation: Conversation) -> None:
        self._turn = replace(self._turn, conversation=conversation)

    def steer(self, texts: Sequence[str], role: Role, deferred: bool) -> None:
        """A `deferred` message came too late for this reply, and the model sees it in the next."""
        (message,) = self._with_files([Message("user", ("\n\n".join(texts),), where="reply")])
        change = Change(interjections.DEFERRED if deferred else interjections.STEERED, "reply")
        self.messages += (replace(message, role=role, change=change.kind),)
        self._holds_reply = True
        self.notices += [change] if deferred else []

    def tally(self) -> Tally:
        """What has been cleared from the window, in this request and before."""
        stubs = [message for message in self.messages if message.change == ChangeKind.RESULT_OFFLOADED]
        shown = thinking.cleared(self.messages, self._turn.edits.thinking_turns, self._sizes)
        return Tally(Cleared(len(stubs), sum(stub.saved for stub in stubs)), thinking.tally(shown))

    def is_ours(self, name: str) -> bool:
        return name in self._ours

    def close(self, sent: Message, issued: Collection[str] = ()) -> None:
        """Keeps what we added, with each file as it was, for the request that brings `sent` back.

        `issued` are the ids in it that prove whose a request is.
        """
        try:
            if self._holds_reply or (self._mentions_files and offer.is_free(self._turn)):
                self._journal.save(self.messages, (), sent, issued)
        except StoreError as error:
            self._report(error)

    def _adopt(self, cut: Cut) -> None:
        if not cut.texts:
            return
        if self._holds_reply:  # so `close` saves it
            self._store.put(self._turn.tenant, cut.texts)
        elif not self._counting:
            self._journal.save(cut.messages, cut.texts)
        seen = _answered(self.messages)
        self.was_cut |= cut.messages[: len(seen)] != seen
        self.messages = cut.messages

    def _report(self, error: StoreError) -> None:
        logger.warning("Context was not reduced: %s", error)
        self.problems.append(Change(ChangeKind.STORE_FAILED, str(error)))

    def _size(self, messages: Sequence[Message]) -> int:
        return self._measured(messages).tokens

    def _measured(self, messages: Sequence[Message]) -> Measured:
        """A history that is summarised in many parts is not rendered whole for each of them."""
        if self.was_cut:
            least = self._sizes.total(message for message in messages if not message.reasoning)
            if least > 2 * self.budget.window:
                return Measured(least + self._head)
        return self._measure(*self.shown(messages))

    @cached_property
    def _head(self) -> int:
        turn, mask = self.shown([Message("user", (".",))])
        return self._measure(replace(turn, prefill=False), mask).tokens


def _answered(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The part that has been in a prompt before."""
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    return messages[:last]
