"""What the inspector marks and keeps, and what the recorder writes."""

import asyncio
import json
import resource

import pytest
from support.agent import Agent, Server
from support.reducing import Reducing, source

from warmline.benchmarks.inputs import read_recording
from warmline.server.api.chat import Chat
from warmline.server.api.recorder import Recorder
from warmline.server.config import InspectorSettings
from warmline.server.inspector import records, views
from warmline.server.inspector.run import Run
from warmline.server.inspector.snapshot import segments, snapshot_of
from warmline.server.reply import End, Report, Usage
from warmline.server.turn import Tool


def marks(server, served):
    snapshot = snapshot_of(served.plan, "", None)
    cut = segments(snapshot.spans, snapshot.marks, server.planner.encoder.decode)
    assert "".join(segment["text"] for segment in cut) == served.text
    return [(segment["change"]["kind"], segment["text"]) for segment in cut if segment["change"]]


def ending(conversation):
    return End((), Usage(), {}, report=Report(conversation, None, ()))


def keep(kept, served, conversation):
    turn = served.plan.request.turn
    with kept.running(turn, Run()) as run:
        run.snapshot = snapshot_of(served.plan, "", None)
        kept.add(run, turn, served.mask, ending(conversation))
    return kept.accounts[""]


@pytest.mark.parametrize("family", ["granite4", "smollm3", "strict"])
def test_a_note_and_a_masked_tool_are_marked_and_a_plain_turn_has_no_marks(family):
    agent = Agent(Server(family), system="It is 09:00:00.")
    assert marks(agent.server, agent.step()) == []
    agent.system, agent.tools = "It is 09:01:00.", agent.tools[:2]
    marked = dict(marks(agent.server, agent.step()))
    assert "09:01:00" in marked["value_appended"] and "tool_kept_and_masked" in marked


def test_a_tools_mark_is_on_the_tool_and_not_on_its_name_in_the_users_text():
    agent = Agent(Server(), task="Write the report.")
    agent.tools.append(Tool("report", "", {}))
    agent.step()
    agent.tools.pop()
    snapshot = snapshot_of(agent.step().plan, "", None)
    cut = segments(snapshot.spans, snapshot.marks, agent.server.planner.encoder.decode)
    (at,) = (at for at, segment in enumerate(cut) if segment["change"] and segment["text"] == "report")
    assert cut[at - 1]["text"].endswith('"name": "')


def test_offloaded_results_and_the_servers_tools_are_marked(tmp_path):
    agent = Reducing(tmp_path, result_tokens=100)
    agent.read(range(2), 500)
    *_, last = agent.service.records.accounts[""].turns.values()
    cut = views.window(last, agent.planner.encoder.decode)["segments"]
    marked = [(segment["change"]["kind"], segment["text"]) for segment in cut if segment["change"]]
    offloaded = [text for kind, text in marked if kind == "result_offloaded"]
    assert ["src/f0.py" in offloaded[0], "src/f1.py" in offloaded[1], len(offloaded)] == [True, True, 2]
    assert "server_tools_added" in dict(marked)


def test_turns_share_their_windows_and_the_oldest_conversation_makes_room():
    kept, server = records.Records(InspectorSettings(memory_mb=1)), Server()
    long = Agent(server, task=source("long", 50_000))
    for _ in range(20):
        last = long.step()
        account = keep(kept, last, "long")
    turns = account.conversations["long"].turns
    assert len(turns) == 20 and kept.meter.used < 400_000
    assert views.window(turns[-1], server.planner.encoder.decode)["segments"][0]["text"] == last.text
    del turns

    for name in "abcd":
        keep(kept, Agent(server, task=source(name, 50_000)).step(), name)
    assert list(account.conversations) == list("abcd") and kept.meter.used <= 1 << 20
    assert [kept.forget("", name) for name in "abcda"] == [True] * 4 + [False]
    assert (kept.meter.used, account.turns, account.totals.turns) == (0, {}, 24)


def test_a_conversation_keeps_its_latest_turns(monkeypatch):
    monkeypatch.setattr(records, "MAX_TURNS", 3)
    kept, agent = records.Records(InspectorSettings()), Agent(Server())
    for _ in range(5):
        account = keep(kept, agent.step(), "a")
    assert [turn.number for turn in account.turns.values()] == [3, 4, 5]


def test_a_full_disk_costs_one_line_of_the_recording_and_no_reply(tmp_path):
    file = tmp_path / "traffic.jsonl"
    file.write_text(json.dumps({"path": "/v1/messages", "body": {}}))  # with no end of line
    recorder = Recorder(file)

    async def serve(text):
        async def events():
            yield ending(text[:5])

        exchange = Chat({"messages": [{"role": "user", "content": text}]}, {})
        headers = {"x-session-id": "s", "x-api-key": "secret"}
        return [event async for event in recorder.watch(events(), exchange, "", headers, 1)]

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert all(asyncio.run(serve(text)) for text in ("first", "large" * 500, "third"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    read = read_recording(file)
    assert [line.conversation for line in read] == ["", "first", "third"]
    assert read[1].headers == {"x-session-id": "s"}
