"""A long history is rendered only where it is new, and still gets its template's own tokens."""

import pytest
from support import agent as support
from support.agent import FAMILIES, Agent, Server
from support.models import GRANITE, load_tokenizer

from warmline.server.rendering.template import Template
from warmline.server.turn import Breakpoint, Message

_FRAME = """{%% set ns = namespace(calls=0) %%}{%% for m in messages %%}
<|start_of_role|>{{ m.role }}<|end_of_role|>%s
{%% for call in m.tool_calls or [] %%}{%% set ns.calls = ns.calls + 1 %%}{{ call.function | tojson }}%s
{%% endfor %%}<|end_of_text|>{%% endfor %%}<|start_of_role|>assistant<|end_of_role|>"""
LOOKING_FAR = {
    "numbers its calls": _FRAME % ("{{ m.content }}", "{{ ns.calls }}"),
    "clips old results": _FRAME % ("{{ m.content[:3] if loop.revindex > 30 else m.content }}", ""),
    "marks every 9th": _FRAME % ("{{ m.content }}{{ '!' if loop.index is divisibleby 9 }}", ""),
}


def converse(agent, turns=40):
    for number in range(turns):
        wanted = agent.server.plain(agent.turn)
        served = (
            agent.answer(f"Next, {number}.")
            if number % 17 == 16
            else agent.step("Same.", "Hm." * (number % 3))
        )
        assert served.plan.tokens.tolist() == wanted


@pytest.fixture
def sizes(monkeypatch):
    """The messages of each rendering."""
    seen, write = [], Template.write
    monkeypatch.setattr(Template, "write", lambda *args: seen.append(len(args[1])) or write(*args))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_renders_a_few_messages_however_long_its_history_is(family, sizes):
    converse(agent := Agent(Server(family), prefix="exact"))
    sizes.clear()
    agent.fields["breakpoints"] = (Breakpoint(-1, 300), Breakpoint(len(agent.history), 300))
    plan = agent.step().plan
    assert max(sizes) < 16 < 80 < len(agent.history)
    assert plan.breakpoints == Server(family).serve(plan.request.turn, Message("assistant")).plan.breakpoints


@pytest.mark.parametrize("name", LOOKING_FAR)
def test_a_template_that_looks_further_back_is_rendered_whole(name, monkeypatch):
    monkeypatch.setattr(support, "template", lambda _: Template(load_tokenizer(GRANITE), LOOKING_FAR[name]))
    converse(Agent(Server(), prefix="exact"))


def test_other_options_and_a_late_result_are_rendered_whole(sizes):
    converse(agent := Agent(Server("thinking"), prefix="exact"))
    for change in (
        lambda: agent.fields.update(template_options={"enable_thinking": False}),
        lambda: agent.history.append(Message("tool", ("Late.",), call_id=agent.history[1].calls[0].id)),
    ):
        change()
        sizes.clear()
        agent.step()
        assert max(sizes) > 80


def test_a_control_token_that_is_left_out_stays_listed():
    agent = Agent(Server(), prefix="exact")
    for number in range(30):
        served = agent.step("<|end_of_text|>" if number == 5 else "Fine.")
    assert [(one.kind, one.where) for one in served.plan.changes] == [
        ("control_token_as_text", "messages[13]")
    ]
