"""The tools that the server runs."""

import re
from dataclasses import replace

import pytest
from support.agent import tool
from support.reducing import Reducing, call, source

from warmline.server.context.definitions import FOR_STORE
from warmline.server.turn import Message, RequestError, ToolChoice

NAMES = {tool.name for tool in FOR_STORE}
ODD = "\ufeffé\0 = 1\r\n\r\n" + "长" * 900 + " needle " + "x y " * 900 + "\n\n<|end_of_text|>\u2028last"


@pytest.fixture
def agent(tmp_path):
    agent = Reducing(tmp_path, result_tokens=100, read_tokens=200, max_steps=2)
    agent.step(ODD, path="docs/odd.txt")
    agent.read(range(2), 500)
    return agent


@pytest.mark.parametrize(
    ("name", "text"), [("docs/odd.txt", ODD), ("f1.py", source(1, 500))], ids=["odd", "code"]
)
def test_reading_on_as_told_gives_the_text_byte_for_byte(agent, name, text):
    pages, place = [], {}
    while not pages or place:
        heading, _, page = agent.look("store_read", name=name, **place).partition("\n")
        place = {key: int(value) for key, value in re.findall(r"(line|column)=(\d+)", heading)}
        pages.append(page)
    assert "".join(pages) == text and 1 < len(pages) < 30
    assert max(map(agent.sizes.text, pages)) <= 200


def test_a_range_a_glob_and_a_grep_in_a_long_line(agent):
    assert (
        agent.look("store_read", name="src/f1.py", line=52, lines=9)
        == "[src/f1.py, lines 52-52 of 52]\n# end of 1\n"
    )
    listed = agent.look("store_glob", pattern="src/**/*.py").splitlines()
    assert [line.split()[0] for line in listed] == ["src/f1.py", "src/f0.py"]
    assert "# file 0" in agent.look("store_read", name=listed[1].split()[-1])
    line, column = re.match(
        r"docs/odd.txt:(\d+):(\d+): .* needle ", agent.look("store_grep", pattern="NEEDLE")
    ).groups()
    assert " needle " in agent.look("store_read", name="docs/odd.txt", line=int(line), column=int(column))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("store_read", {"name": "../../etc/passwd"}, "Error: nothing is stored"),
        ("store_read", {"name": "src/f0.py", "line": 99}, "has only 52 lines"),
        ("store_read", {"name": "src/f0.py", "lines": -1}, "Error: lines"),
        ("store_read", {"name": "F0"}, "# file 0"),
        ("store_grep", {"pattern": "end of 1", "name": "anything"}, "src/f1.py:52"),
        ("store_read", {}, "Error: name"),
        ("store_grep", {"pattern": "= 1(", "name": "docs/*"}, "Nothing matches."),
        ("store_grep", {"pattern": "^(.*)*(x y )*!$"}, "Nothing matches."),
        ("store_grep", {"pattern": ""}, "There is more"),
    ],
)
def test_a_bad_call_gets_an_answer_that_the_model_can_act_on(agent, name, arguments, expected):
    assert expected in agent.look(name, **arguments)


def test_one_conversation_does_not_reach_anothers_texts(agent, tmp_path):
    reference = agent.look("store_glob", pattern="*odd*").split()[-1]
    other = Reducing(tmp_path, result_tokens=100)
    other.step(f"See {reference}")
    other.read([5], 500)
    assert other.look("store_grep", pattern="needle") == "Nothing matches."
    assert other.look("store_read", name=reference).startswith("Error")


def test_they_are_in_the_head_from_the_first_turn_and_callable_once_there_is_something_to_read(agent):
    first, last = agent.served[0], agent.served[-1]
    assert all(name in first.text for name in NAMES) and not any(one.miss for one in agent.served[1:])
    assert NAMES.isdisjoint(one.name for one in first.mask.tools)
    assert {one.name for one in last.mask.tools} >= NAMES


@pytest.mark.parametrize(
    "fields",
    [
        {"choice": ToolChoice("none")},
        {"choice": ToolChoice("required", ("run",), True)},
        {"sampling": {"n": 2}},
    ],
)
def test_they_give_way_to_what_the_request_demands(agent, fields):
    agent.fields = fields
    assert NAMES.isdisjoint(one.name for one in agent.open().shown()[1].tools)


def test_steps_stay_in_later_prompts_and_end_at_the_limit(agent):
    last = agent.step("ok", looks=[call("store_grep", pattern="end of 0"), call("store_glob", pattern="*")])
    assert NAMES.isdisjoint(one.name for one in last.mask.tools)
    later = agent.step("ok")
    assert "f0.py:52: # end of 0" in later.text and later.miss is None
    assert not any(one.name in NAMES for message in agent.history for one in message.calls)


def test_a_reply_is_known_again_when_split_trimmed_or_mixed_with_the_clients_calls(agent):
    theirs, ours = call("run"), call("store_grep", pattern="end of 1")
    looking = Message("assistant", ("Let me look.",), "Hm.", (call("store_glob", pattern="*"),))
    sent = agent.serve(looking, Message("assistant", ("And run. ",), calls=(theirs, ours)))
    assert sent == Message("assistant", ("Let me look.\n\nAnd run. ",), "Hm.", (theirs,))
    agent.history += [
        Message("assistant", ("Let me look.",)),
        replace(sent, parts=("And run.",), reasoning=""),
    ]
    agent.history += [Message("tool", ("Ran.",), call_id=theirs.id)]
    *_, reply, first, second = (one for one in agent.open().messages if not one.instructs)
    assert [one.id for one in reply.calls] == [first.call_id, second.call_id] and "end of 1" in first.text


def test_a_clients_tool_of_the_same_name_is_refused(agent):
    agent.tools.append(tool("store_read"))
    with pytest.raises(RequestError, match="'store_read' is one of the server's own"):
        agent.open()
