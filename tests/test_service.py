"""A request's whole way, on a scripted engine."""

import asyncio
from pathlib import Path

import pytest
from support.reducing import TASK, Reducing, call

from warmline.server.backends.engine import PromptMismatch
from warmline.server.changes import ChangeKind
from warmline.server.turn import Message, RequestError

PLAINLY = ("served_plainly", "planner")


def changes(agent):
    return [(change.kind, change.where) for change in agent.report.changes]


def failing(*args, **options):
    raise KeyError("a fault of ours")


@pytest.mark.parametrize("settings", [{"enabled": False}, {"window": 4000}])
def test_a_planners_fault_still_gives_an_answer_from_the_whole_history(tmp_path, monkeypatch, settings):
    agent = Reducing(tmp_path, **settings)
    agent.step("First result.")
    with monkeypatch.context() as patch:
        patch.setattr(agent.planner, "plan", failing)
        agent.step("ok")
    ((job, _),) = agent.engine.runs
    assert PLAINLY in changes(agent) and job.tokens is None
    assert [message.text for message in job.turn.messages] == ["Be brief.", TASK, "", "First result."]
    assert agent.step("ok").cached and PLAINLY not in changes(agent)


def test_a_fault_in_recording_still_gives_the_answer(tmp_path, monkeypatch):
    agent, reply = Reducing(tmp_path), Message("assistant", ("Done.",))
    monkeypatch.setattr(agent.planner, "record", failing)
    assert agent.serve(reply) == reply


def test_a_plan_that_the_engine_would_not_get_is_dropped(tmp_path, monkeypatch):
    agent = Reducing(tmp_path)
    start = agent.engine.start

    async def plain_only(job, *args):
        if job.tokens:
            raise PromptMismatch
        return await start(job, *args)

    monkeypatch.setattr(agent.engine, "start", plain_only)
    assert agent.step("ok").tokens is None and PLAINLY in changes(agent)


def test_the_runs_of_one_request_are_one_conversation_even_with_no_plan(tmp_path, monkeypatch):
    agent = Reducing(tmp_path)
    monkeypatch.setattr(agent.planner, "plan", failing)
    agent.step("ok", looks=[call("store_glob", pattern="*")])
    assert [job.hints.conversation for job, _ in agent.engine.runs] == [agent.report.conversation] * 2


def test_a_side_request_leaves_the_agents_fork_point_alone(tmp_path):
    agent = Reducing(tmp_path, enabled=False)
    agent.fields = {"name": "c"}
    agent.step("ok")
    agent.system, agent.tools, agent.history = "Write a title.", [], agent.history[:1]
    agent.serve(Message("assistant", ("A title",)))
    assert agent.service.conversations.fork_point("", "c", None).reply.calls


def test_forgetting_reaches_every_store_and_the_engine(tmp_path):
    agent = Reducing(tmp_path, enabled=False)
    agent.fields, service = {"name": "c"}, agent.service
    agent.step("ok")
    assert asyncio.run(service.conversations.forget("", "c")) and agent.engine.released == ["c"]
    assert not service.records.accounts[""].turns and not asyncio.run(service.conversations.forget("", "c"))
    with pytest.raises(RequestError, match="no turn of a conversation"):
        service.conversations.fork_point("", "c", None)


@pytest.mark.parametrize("field", ["sampling", "template_options", "compare_with"])
def test_a_fork_point_counts_all_that_it_keeps(tmp_path, field):
    agent, text = Reducing(tmp_path, enabled=False), "x" * 2_000_000
    agent.fields = {"name": "c", field: text if field == "compare_with" else {"any": text}}
    agent.step("ok")
    assert agent.service.conversations.fork_point("", "c", None).size > len(text)


def test_the_docs_name_every_kind_of_change():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    assert [kind for kind in ChangeKind if f"`{kind}`" not in docs] == []
