"""Random conversations, and random edits of any words, against the planner's promises."""

import json
import os
import random
import re
from array import array
from dataclasses import replace
from functools import cache
from itertools import count

from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.agent import FAMILIES, Agent, Server, tool

from warmline.server.backends.offline import OfflinePlanner
from warmline.server.measuring.trial import PLACEMENTS
from warmline.server.planner.miss import shared_length
from warmline.server.planner.rewrites import NONE, Rewrite, Rewrites
from warmline.server.turn import Message

families = st.sampled_from(FAMILIES)
texts = st.text(st.sampled_from('ab \n\t.é字😀"\\{}<>'), max_size=12)
ON_TEXT = ["reword", "replace", "add", "drop", "swap", "roll"]
OTHERS = ["none", "add tool", "drop tool", "shuffle", "trim", "retry", "redact"]
edit_lists = st.lists(
    st.tuples(st.sampled_from(ON_TEXT + OTHERS), st.booleans(), st.booleans(), st.integers(0, 20)), max_size=8
)
seeds, names = st.integers(0, 1000), st.sampled_from(["", "id"])
FORMS = ["{} {} {}.", "{}: {} {}", "- {} {} {}", "{} {} {}", "{} {} {}:", "\n{} {} {}。", "{}. {} {}."]
WORD = re.compile(r"Q[a-j]+q")
CUE = 12  # tokens of a prompt's end, and of a message's frame
_numbers, _tenants = count(), count()
cached_server = cache(Server)
# With any verdicts that the measuring may come to, or with all rewrites on.
modes = st.just({}) | st.builds(
    lambda on, placement: {"prefix": "auto", "measured": Rewrites(on, placement)},
    st.frozensets(st.sampled_from(Rewrite)),
    st.sampled_from(PLACEMENTS),
)


def examples(number):
    """`FUZZ=20` draws twenty times as many, from fresh seeds."""
    times = int(os.environ.get("FUZZ", 1))
    return settings(max_examples=number * times, derandomize=times == 1)


def word():
    """One that no text has had."""
    return "Q" + "".join("abcdefghij"[int(digit)] for digit in str(next(_numbers))) + "q"


def line(draw):
    return draw.choice(FORMS).format(word(), word(), word())


def fresh(family, seed=0, measured=NONE, **fields):
    """Its words depend on the seed alone, not on the tests that ran before."""
    global _numbers
    server, draw, _numbers = cached_server(family), random.Random(seed), count(seed * 97)
    server.seen.clear()
    server.tenants = {"": OfflinePlanner(server.planner, measured)}
    system, task = ("\n".join(line(draw) for _ in range(size)) for size in (7, 4))
    return Agent(server, **{"system": system, "task": task, "tenant": f"t{next(_tenants)}"} | fields)


def edited(text, kind, pick):
    """The text, and its words that went with nothing in their place."""
    lines, draw = text.split("\n"), random.Random(pick)
    at = draw.choice([at for at, one in enumerate(lines) if one])
    if kind == "reword" and WORD.search(lines[at]):
        lines[at] = lines[at].replace(draw.choice(WORD.findall(lines[at])), word())
    elif kind == "replace":
        lines[at] = line(draw)
    elif kind == "add":
        lines.insert(at + pick % 2, line(draw))
    elif kind == "drop" and len([*filter(None, lines)]) > 1:
        gone = WORD.findall(lines.pop(at))
        return "\n".join(lines), gone
    elif kind == "swap":
        lines[at], lines[at - 1] = lines[at - 1], lines[at]
    elif kind == "roll":
        lines = [*lines[1:], line(draw)]
    return "\n".join(lines), []


def edit(agent, kind, in_head, pick):
    history, gone = agent.history, []
    if kind in ON_TEXT and in_head:
        agent.system, gone = edited(agent.system, kind, pick)
    elif kind in ON_TEXT:
        text, gone = edited(history[0].text, kind, pick)
        history[0] = replace(history[0], parts=(text,))
    elif kind == "add tool":
        agent.tools.insert(pick % (len(agent.tools) + 1), tool(f"T{next(_numbers)}x"))
    elif kind == "drop tool" and len(agent.tools) > 1:
        del agent.tools[pick % len(agent.tools)]
    elif kind == "shuffle":
        agent.tools.reverse()
    elif kind == "retry" and len(history) > 2:
        del history[-2:]
    elif kind == "trim":
        starts = [index for index, message in enumerate(history) if message.role == "user"]
        gone = WORD.findall(str(history[: (start := starts[pick % len(starts)])]))
        del history[:start]
    elif kind == "redact":
        at = pick % len(history) // 2 * 2
        gone, history[at] = WORD.findall(history[at].text), replace(history[at], parts=(word(),))
    return gone


def talk(agent, script, calls_first=True):
    """Each turn, what became of it, and the words that its edit took away."""
    for kind, calls, in_head, pick in [("none", calls_first, True, 0), *script]:
        gone, turn = edit(agent, kind, in_head, pick), agent.turn
        yield turn, agent.step(word()) if calls else agent.answer(word(), word()), gone


def plain_text(agent, turn):
    return agent.server.planner.encoder.decode(agent.server.plain(turn))


@examples(60)
@given(families, texts, st.lists(st.tuples(st.booleans(), texts), min_size=1, max_size=5), modes)
def test_plain_when_plain(family, system, steps, mode):
    agent = fresh(family, system=system, **mode)
    for calls, text in steps:
        turn, served = agent.turn, (agent.step if calls else agent.answer)(text)
        assert list(served.plan.tokens) == agent.server.plain(turn) and not served.kinds


@examples(250)
@given(families, seeds, edit_lists, names, st.booleans(), modes)
@example("granite4", 670, [("drop", 0, 1, 1), ("drop", 0, 1, 1)], "id", False, {})
@example("thinking", 527, [("replace", 0, 1, 1), ("swap", 1, 1, 1), ("drop", 1, 1, 1)], "", True, {})
def test_never_stale_and_said_aloud(family, seed, script, name, proves, mode):
    agent = fresh(family, seed, name=name, **mode)
    for turn, served, gone in talk(
        agent, [(kind, calls and proves, *rest) for kind, calls, *rest in script], proves
    ):
        plain, notes = plain_text(agent, turn), served.plan.view.notes
        wanted, shown = (set(WORD.findall(text)) for text in (plain, served.text))
        assert wanted <= shown and not shown & {*gone}
        # An old word is there only if a note says what has become of it, or newer floating text follows.
        mended = set(WORD.findall(str([one.text for one in notes if one.change.kind == "value_appended"])))
        assert shown - wanted <= mended
        assert set(re.findall(r"T\d+x", served.text)) >= set(re.findall(r"T\d+x", plain))
        assert served.mask.tools == turn.tools
        assert served.kinds or served.text == plain


@examples(150)
@given(families, seeds, st.integers(0, 3), edit_lists, edit_lists, st.booleans(), modes)
def test_never_anothers(family, seed, shared, first, second, calls, mode):
    """Two users share an API key, a `prompt_cache_key` and their first turns, and then take turns."""
    ann = fresh(family, seed, name="k", cache_key="k", **mode)
    bob = Agent(ann.server, ann.system, task=ann.history[0].text, **ann.fields)
    for _ in range(shared):
        text = word()
        for agent in (ann, bob):
            agent.step(text) if calls else agent.answer(text)
    sent = {ann: set(), bob: set()}
    for agent in sent:
        sent[agent] |= set(WORD.findall(str(agent.turn.messages)))
    for steps in zip(first, second, strict=False):
        for agent, (kind, makes_call, in_head, pick) in zip(sent, steps, strict=True):
            edit(agent, kind, in_head, pick)
            sent[agent] |= set(re.findall(r"Q[a-j]+q|T\d+x", str(agent.turn)))
            served = agent.step("Same.") if makes_call else agent.answer("Same.")
            assert set(re.findall(r"Q[a-j]+q|T\d+x", served.text)) <= sent[agent]


@examples(150)
@given(families, seeds, edit_lists, names)
def test_a_change_never_stands_before_the_call_that_may_have_caused_it(family, seed, script, name):
    """Unless it stands in its own place, as in the plain prompt."""
    agent, before = fresh(family, seed, name=name), set()
    for turn, served, _ in talk(agent, script):
        new = set(WORD.findall(str(turn.messages))) - before
        before |= new
        replied = max((at for at, one in enumerate(turn.history, 1) if one.role != "user"), default=0)
        assert all(
            note.position >= replied for note in served.plan.view.notes if new & {*WORD.findall(note.text)}
        )


@examples(250)
@given(families, seeds, edit_lists, st.sampled_from(["ids", "header", "none"]), modes)
@example("granite4", 59, [("roll", 0, 1, 0), ("swap", 0, 1, 1), ("reword", 0, 1, 0)], "none", {})
@example("smollm2", 2288, [("swap", 0, 0, 19), ("drop", 0, 0, 8)], "none", {})
@example(
    "granite3",
    491,
    [("drop tool", 0, 0, 6), ("add tool", 0, 0, 18), ("roll", 0, 1, 4), ("drop tool", 0, 1, 16)],
    "none",
    {},
)
@example("granite4", 601, [("roll", 0, 1, 0), ("swap", 0, 1, 1), ("swap", 0, 1, 15)], "none", {})
@example("thinking", 657, [("reword", 1, 0, 1), ("redact", 1, 1, 2)], "ids", {})
@example("granite4", 0, [("add tool", 0, 0, 2), ("drop tool", 0, 0, 3)], "ids", {"prefix": "exact"})
def test_never_worse(family, seed, script, proof, mode):
    """At every turn, a conversation has prefilled no more so far than on stock, but for the moved text.

    A new tool that we put after the old ones is moved text too. The docs' one exception is left out: a return
    to an older prompt that only a note has told.
    """
    agent, stock, balance = fresh(family, seed, name="c" * (proof == "header"), **mode), [], 0
    script, latest = [(kind, calls and proof == "ids", *rest) for kind, calls, *rest in script], []
    known = {one.name for one in agent.tools}
    for turn, served, _ in talk(agent, script, proof == "ids"):
        plain, count = array("I", agent.server.plain(turn)), agent.server.planner.encoder.count
        theirs = len(plain) - max((shared_length(one, plain[:-1]) for one in stock + latest), default=0)
        moved = sum(count(note.text + note.closing) + CUE for note in served.plan.view.notes)
        for one in turn.tools[:-1]:
            moved += count(json.dumps(one.definition())) * (one.name not in known)
        known |= {one.name for one in turn.tools}
        balance += theirs + moved - (len(served.plan.tokens) - served.cached)
        assert balance >= 0
        is_told = any(note.change.kind != "text_floated" for note in served.plan.view.notes)
        stock, latest = stock + [plain] * (not is_told), [plain]


@examples(60)
@given(families, seeds, edit_lists)
def test_another_tenant_with_the_same_name_and_history_gets_the_templates_own_prompt(family, seed, script):
    owner = fresh(family, seed, name="c")
    list(talk(owner, script))
    turn = replace(owner.turn, tenant=f"t{next(_tenants)}")
    assert list(owner.server.serve(turn, Message("assistant")).plan.tokens) == owner.server.plain(turn)
