"""Several runs of the model as the one reply that the client sees."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from warmline.server.reply import Delta, End, Ending, Event, Iteration, Report, Start, Usage, overall
from warmline.server.shapes import without
from warmline.server.turn import Message, Turn

_LIMITS = ("max_completion_tokens", "max_tokens")
_GAP = "\n\n"


class ReplyAccumulator:
    """The runs of one request so far, joined into the reply that the client sees."""

    def __init__(self, turn: Turn, is_ours: Callable[[str], bool]) -> None:
        self._is_ours = is_ours
        self._limits = [key for key in _LIMITS if turn.sampling.get(key)]
        self._most = turn.sampling[self._limits[0]] if self._limits else None
        self._ends: list[End] = []
        self._iterations: list[Iteration] = []
        self._text = self._reasoning = ""  # of the runs that have ended
        self._gap = ""  # owed before the next text

    @property
    def last(self) -> Message:
        return self._ends[-1].endings[0].message

    @property
    def has_only_summaries(self) -> bool:
        return bool(self._iterations) and not self._ends

    @property
    def may_go_on(self) -> bool:
        has_room = not self._most or self.usage.output < self._most
        return has_room and self._ends[-1].endings[0].reason != "length"

    @property
    def usage(self) -> Usage:
        return overall([end.usage for end in self._ends])

    def limited(self, turn: Turn) -> Turn:
        """The runs share the client's limit on output."""
        if not (self._ends and self._most):
            return turn
        left = dict.fromkeys(self._limits, self._most - self.usage.output)
        return replace(turn, sampling={**turn.sampling, **left, "min_tokens": 0})

    def add_aside(self, iteration: Iteration) -> None:
        self._iterations.append(iteration)

    def pause(self, conversation: str) -> None:
        """Ends with no run of the reply itself."""
        ending = Ending(Message("assistant"), "compaction", None)
        self._ends.append(End((ending,), Usage(), {}, Report(conversation, None, ())))

    def add(self, event: Event, after_start: Sequence[Event]) -> Iterator[Event]:
        """What to send now for an event of the current run."""
        if isinstance(event, Delta) and event.calls:
            event = replace(event, calls=tuple(one for one in event.calls if not self._is_ours(one.name)))
        if isinstance(event, End):
            message = event.endings[0].message
            self._text += (_GAP if self._text and message.text else "") + message.text
            self._reasoning += message.reasoning
            self._gap = _GAP if self._text else ""
            self._ends.append(event)
            self._iterations.append(Iteration("message", event.usage))
        elif not self._ends:
            yield from (event, *after_start) if isinstance(event, Start) else (event,)
        elif isinstance(event, Delta):
            text, self._gap = (self._gap + event.text, "") if event.text else ("", self._gap)
            (choice,) = event.chunk["choices"]
            # OpenAI's SDK would join a second role to the first.
            delta = without(choice["delta"], "role")
            chunk = without(event.chunk, "prompt_token_ids", "prompt_text")  # the first run has told those
            yield Delta(event.reasoning, text, chunk | {"choices": [choice | {"delta": delta}]}, event.calls)

    def end(self) -> End:
        end, ending = self._ends[-1], self._ends[-1].endings[0]
        calls = tuple(call for call in ending.message.calls if not self._is_ours(call.name))
        ran_out = ending.message.calls and not calls  # in a step of ours
        reason = "length" if ran_out else ending.reason
        message = Message("assistant", (self._text,) if self._text else (), self._reasoning, calls)
        reports = [one.report for one in self._ends if one.report]
        is_plain = [iteration.kind for iteration in self._iterations] == ["message"]
        report = replace(
            reports[-1],
            miss=next((one.miss for one in reports if one.miss), None),
            cached_in=reports[0].cached_in,
            changes=tuple(dict.fromkeys(change for one in reports for change in one.changes)),
            iterations=() if is_plain else tuple(self._iterations),
        )
        cut = None if ending.cut and self._is_ours(ending.cut.name) else ending.cut
        endings = (replace(ending, message=message, reason=reason, cut=cut), *end.endings[1:])
        return replace(end, endings=endings, usage=self.usage, report=report)
