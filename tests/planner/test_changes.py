"""Text that keeps changing: notes with proof, and floating where it is known."""

import gc
from dataclasses import replace
from itertools import count, pairwise
from types import FunctionType, ModuleType

import pytest
from support.agent import FAMILIES, Agent, Server, tool, user
from support.shapes import RULES, SHAPES, dressed

from warmline.server.turn import Message, ToolChoice

_numbers = count()
CODE = "\n".join(f"def f{n}(x): return x + {7 * n}" for n in range(40))


def words():
    return " ".join(f"w{next(_numbers)}" for _ in range(40))


class Changing(Agent):
    """An agent whose request carries a shape's state."""

    def __init__(self, server, shape, start=0, gap="\n\n", **fields):
        super().__init__(server, RULES, task=f"Review {words()}.\n{CODE}", **fields)
        self.shape, self.number, self.gap = shape, start, gap

    @property
    def turn(self):
        pairs = [(one.role, one.text) for one in self.history]
        system, pairs = dressed(self.shape, self.number, self.system, pairs, self.gap)
        history = (
            replace(one, parts=(text,) if text else ())
            for one, (_, text) in zip(self.history, pairs, strict=True)
        )
        return replace(super().turn, messages=(Message("system", (system,)), *history))

    def run(self, calls, turns=10):
        for at in range(turns):
            served = self.step(words()) if calls and at % 3 < 2 else self.answer(words(), words())
            yield served, self.shape.text(self.number)
            self.number += 1


def misses(served):
    return [one.miss for one in served if one.miss and one.miss.cause != "cold"]


@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["line", "paragraph"])
@pytest.mark.parametrize("calls", [False, True], ids=["chat", "loop"])
@pytest.mark.parametrize("named", [False, True], ids=["no id", "id"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_costs_its_agent_one_miss_at_most(shape, named, calls, gap):
    server = Server()
    for number in range(3):
        agent = Changing(server, SHAPES[shape], 3 * number, gap, name=f"c{number}" if named else "")
        served, states = zip(*agent.run(calls), strict=True)
        assert len(misses(served)) <= (number == 0)
        # Whatever the reply says: no turn goes back further than the exchanges behind floating text.
        lost = [len(old.plan.tokens) - new.cached for old, new in pairwise(served)]
        assert sum(tokens > 700 for tokens in lost) <= (number == 0)
        for one, state in zip(served, states, strict=True):
            assert all(line in one.text for line in state.splitlines())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", ["git status", "clock in the task", "changing reminder"])
def test_floating_text_is_shown_once_and_only_in_its_newest_form(family, shape):
    agent = Changing(Server(family), SHAPES[shape])
    for at, (served, state) in enumerate(agent.run(calls=False)):
        older = {line for turn in range(at) for line in agent.shape.text(turn).splitlines()}
        assert served.text.count(state) == 1
        assert not any(line in served.text for line in older - {*state.splitlines()})
    assert "text_floated" in served.kinds


@pytest.mark.parametrize("given", ["config", "request"])
@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ("git status", r"(?s)^Status:.*"),
        ("separator", r"[\d,]+/2,200"),
        ("passages", "(?s)<context>.*?</context>"),
        ("passages", "(?s)<context>(?P<volatile>.*?)</context>"),
        ("clock in the task", "<current-time>.*"),
    ],
)
def test_what_is_declared_volatile_never_misses(shape, pattern, given):
    server = Server(volatile=[pattern] if given == "config" else [])
    agent = Changing(server, SHAPES[shape], volatile=(pattern,) if given == "request" else ())
    served = [one for one, _ in agent.run(calls=False)]
    assert not misses(served) and all("text_floated" in one.kinds for one in served)
    assert all(line in served[-1].text for line in agent.shape.text(9).splitlines())


def test_floating_text_stays_where_it_is_until_it_changes():
    agent = Agent(Server(volatile=["Branch: .*"]), f"{RULES}\nBranch: main")
    served = [agent.answer(f"Question {n}.") for n in range(3)]
    assert served[2].text.startswith(served[1].text) and served[1].text.startswith(served[0].text)
    agent.system = f"{RULES}\nBranch: next"
    last = agent.answer()
    assert "main" not in last.text and last.text.index("Question 1") < last.text.index("Branch: next")


@pytest.mark.parametrize(("conversation", "stays"), [("c", True), ("", False)])
def test_an_old_copy_far_back_stays_only_with_proof(conversation, stays):
    agent = Agent(Server(volatile=["Date: .*"]), f"{RULES}\nDate: Monday", name=conversation)
    before = [agent.answer(CODE * 4) for _ in range(5)][-1]
    agent.system = f"{RULES}\nDate: Tuesday"
    served = agent.answer()
    assert ("Monday" in served.text) == stays == (served.cached > len(before.plan.tokens) - 8)
    assert served.text.rindex("Tuesday") > served.text.rindex("Done.")
    assert (served.miss and (served.miss.cause, served.miss.where)) == (
        None if stays else ("system_changed", "messages[0]")
    )


def test_a_users_floating_text_never_passes_for_the_operators():
    agent = Agent(Server(volatile=["Note: .*"]), task="Fix it.\nNote: one")
    first = agent.step()
    assert "user<|end_of_role|>Fix it.\n\nNote: one<|end_of_text|>" in first.text
    agent.history[0] = user("Fix it.\nNote: two")
    assert "from the user's earlier message, in case it is needed:\nNote: two" in agent.step().text


def test_a_whole_question_never_floats():
    agent = Agent(Server(volatile=["Fix.*"]))
    turn = agent.turn
    assert list(agent.step().plan.tokens) == agent.server.plain(turn)


@pytest.mark.parametrize("prefix", ["off", "exact"])
def test_nothing_floats_unless_the_prefix_is_stable(prefix):
    agent = Changing(Server(volatile=["Memory.*"]), SHAPES["separator"], prefix=prefix)
    assert not any(served.kinds for served, _ in agent.run(calls=False, turns=4))


def test_what_is_learned_is_one_agents_and_holds_no_text():
    server = Server()
    list(Changing(server, SHAPES["branch"]).run(calls=False))
    for other in (
        Agent(server, "You write poems.\nCurrent branch: oak", tools="xy"),
        Changing(server, SHAPES["branch"], tenant="other"),
    ):
        turn = other.turn
        assert list(other.answer().plan.tokens) == server.plain(turn)
    assert "branch" not in repr(server.planner.agents._agents)


def test_a_moved_reminder_leaves_its_old_copy_and_the_loop_cached():
    agent = Changing(Server(), SHAPES["reminder"])
    served = [one for one, _ in agent.run(calls=True, turns=4)]
    assert served[3].text.startswith(served[2].text) and served[3].kinds == {"old_text_kept"}


def test_reordered_lines_are_shown_in_their_new_order():
    agent = Agent(Server(), "Allowed:\n- read\n- write\n\nForbidden:\n- push")
    agent.step()
    agent.system = "Allowed:\n- read\n\nForbidden:\n- push\n- write"
    note = agent.step().text.partition("Fix the bug.")[2]
    assert 'has changed to "Allowed:\n- read"' in note and 'after "- push":\n- write' in note
    agent.system = "Allowed:\n- read\n\nForbidden:\n- write\n- push"
    assert 'has changed to "Forbidden:\n- write\n- push"' in agent.step().text


def test_a_line_that_a_note_added_and_the_client_removed_costs_only_what_follows_the_note():
    agent = Agent(Server(), RULES, task=CODE)
    before = [agent.step(CODE) for _ in range(2)][-1]
    agent.system = f"{RULES}\nNever push."
    agent.step()
    agent.system = RULES
    served = agent.step()
    assert "Never push" not in served.text and served.cached >= len(before.plan.tokens) - 8


@pytest.mark.parametrize("edit", ["first message", "later rule"])
def test_after_a_tick_an_edit_costs_what_follows_it_and_is_what_is_blamed(edit):
    agent = Agent(Server(), f"It is 10:00.\n{RULES}\nNever push.\nBe kind.")
    for minute in range(3):
        agent.system = agent.system.replace(f"10:0{minute - 1}", f"10:0{minute}")
        before = agent.step()
    agent.system = agent.system.replace("10:02", "10:03")
    if edit == "later rule":
        agent.system = agent.system.replace("Never push.\n", "")
    else:
        agent.history[0] = user("Write a poem.")
    served = agent.step()
    gone, new, miss = {
        "later rule": ("\nNever push.", "", ("system_changed", "messages[0]")),
        "first message": ("Fix the bug.", "Write a poem.", ("messages_changed", "messages[1].content")),
    }[edit]
    # A removed rule has the head rendered anew, so that is cached only as far as the old clock.
    cached = before.text.partition("It is 10:00" if edit == "later rule" else gone)[0]
    assert served.text.startswith(cached) and gone not in served.text
    assert (served.miss.cause, served.miss.where) == miss and "10:03" in served.text
    assert (served.difference.was, served.difference.now) == (gone, new)


@pytest.mark.parametrize("calls", [False, True])
def test_a_moved_head_outlasts_an_edit_of_the_first_message(calls):
    server, long = Server(), RULES * 12
    for project in ("alpha", "beta"):
        agent = Agent(server, f"{RULES}\n\nFolder: /srv/{project}", task=f"Tidy {project}.")
        agent.tools = [tool("a", long)]
        before = [agent.step() if calls else agent.answer(words(), words()) for _ in range(3)][-1]
    agent.history[0] = user("Write a poem.")
    served = agent.answer()
    assert (
        served.text.startswith(before.text.partition("Tidy beta")[0]) and "varying_part_moved" in served.kinds
    )
    assert served.miss.where == "messages[1].content"


@pytest.mark.parametrize("family", ["granite4", "smollm3", "strict"])
def test_with_no_instructions_a_first_note_goes_behind_the_tools(family):
    server = Server(family)
    plain, narrowed = (
        server.serve(replace(Agent(server).turn, messages=(user(text),), choice=choice), Message("assistant"))
        for text, choice in (("One.", ToolChoice()), ("Two.", ToolChoice(names=("a",))))
    )
    assert narrowed.text.startswith(plain.text.partition("One.")[0]) and "only these" in narrowed.text


@pytest.mark.parametrize("cites", [False, True])
def test_a_window_that_slides_over_like_messages_is_no_rewording(cites):
    agent = Agent(Server(), task=f"Turn: 0\n{CODE}", name="c")
    for number in range(1, 6):
        agent.fields["cited"] = (agent.server.reply_id,) if cites else ()
        served = agent.answer(f"Turn: {number}\n{CODE}")
        assert [f"Turn: {n}" in served.text for n in range(number)] == [
            n >= number - 2 for n in range(number)
        ]
        del agent.history[:-3]


def test_a_block_that_one_conversation_loses_costs_another_nothing():
    """The second one's block moves on to its next question, with other words."""

    def memory(text):
        return f"\n\n<memory>\n[Recalled.]\n- {text}\n</memory>"

    server = Server()
    for name, later in (("parser", ""), ("lexer", memory("Tests run at night."))):
        agent = Agent(server, task=f"Check the {name}." + memory(f"The {name} is old."), name=name)
        agent.step(CODE)
        before = agent.answer(f"Go on.{later}")
        agent.history[0] = user(f"Check the {name}.")
        served = agent.answer()
    assert served.cached >= len(before.plan.tokens) and served.miss is None


def test_a_block_that_moved_on_and_was_then_withdrawn_leaves_no_copy():
    block = "\n\n<reminder>\nNever push.\n</reminder>"
    agent = Agent(Server(), task=f"Fix it.{block}")
    agent.step()
    agent.answer(f"Go on.{block}")
    agent.history[0] = user("Fix it.")
    assert agent.step().text.count("Never push.") == 2
    agent.history[-3] = user("Go on.")
    assert "Never push." not in agent.step().text


def test_a_forgotten_conversation_leaves_none_of_its_text():
    def texts_in(thing, seen):
        if id(thing) not in seen and not isinstance(thing, type | ModuleType | FunctionType):
            seen.add(id(thing))
            yield from [thing] if isinstance(thing, str) else ()
            for inner in gc.get_referents(thing):
                yield from texts_in(inner, seen)

    server = Server()
    agent = Changing(server, SHAPES["branch"], name="c")
    agent.system, agent.tools = f"{RULES}\n\nThe word is hush.", [tool("a", "Says hush.")]
    list(agent.run(calls=True, turns=3))
    own, skipped = server.tenants[""], {id(server.template), id(server.template.codec)}
    assert any("hush" in text for text in texts_in(own, set(skipped)))
    assert own.planner.ledger.forget("c")
    gc.collect()
    assert not [text for text in texts_in(own, set(skipped)) if "hush" in text]


def test_the_first_project_keeps_the_head_that_it_has_in_the_cache():
    server = Server()
    for number, project in enumerate(("alpha", "beta", "alpha")):
        agent = Agent(server, f"{RULES}\n\nFolder: /srv/{project}", task=f"Task {number}.")
        agent.tools = [tool("a", RULES * 12)]
        served = agent.step()
    assert not served.kinds and served.cached > len(served.plan.tokens) - 16


@pytest.mark.parametrize(
    ("text", "was", "now"),
    [
        ('{"rows":[' + '{"id":1,"ok":true},' * 40 + '{"id":2,"ok":@}]}', "true", "false"),
        ("请把这个模块保持整洁" * 40 + "并且使用@缩进", "制表符", "空格"),
        ("x" * 400 + "-@", "1", "2"),
    ],
    ids=["compact JSON", "Chinese", "one long word"],
)
def test_the_diff_of_a_miss_shows_an_edit_late_in_a_text_with_no_spaces(text, was, now):
    agent = Agent(Server())
    agent.step(text.replace("@", was))
    agent.step()
    agent.history[2] = replace(agent.history[2], parts=(text.replace("@", now),))
    shown = agent.step().difference
    assert shown.was.endswith(was) and shown.now.endswith(now) and len(shown.was) < 40
