"""One tenant's work and memory are never another's."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest
from support.agent import Server, template, tool, user
from support.reducing import Reducing, source
from support.scripted import ScriptedEngine, served

from warmline.kernels.lazy import cached_property
from warmline.server.api.chat import Chat
from warmline.server.backends.backend import Caller
from warmline.server.backends.local import LocalBackend
from warmline.server.config import Config, ContextSettings, Options
from warmline.server.context.store import Store, Text
from warmline.server.context.window import Window
from warmline.server.context.workspace.files import Workspaces
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.planner.planner import Planner
from warmline.server.rendering.codec import TokenCodec
from warmline.server.rendering.encoding import Encoder
from warmline.server.serving.service import Service
from warmline.server.threads import TenantThreads
from warmline.server.turn import Message, TooLong, Turn

REPLY, PATIENCE = Message("assistant", ("Done.",)), 60


def service_in(folder, **settings):
    config, engine = Config.model_validate(settings), ScriptedEngine(1 << 17)
    engine.replies += [REPLY] * 1000
    planner = Planner(template("granite4"), engine.limits, config.planner, can_mask=True)
    local = LocalBackend(engine, config, planner, MaskCompiler(FORMATS["hermes"]))
    return Service(
        local, config, Store(folder / "store.sqlite", config.store), Workspaces(folder, config.workspaces)
    )


async def ask(service, tenant, *messages, context=None, **fields):
    turn = Turn(messages or (user("Hi"),), (tool("read"),), tenant=tenant, **fields)
    return [event async for event in await service.serve(turn, Options(context=context), Caller("r", None))][
        -1
    ]


@pytest.mark.parametrize(
    ("owner", "work"), [(Planner, "plan"), (MaskCompiler, "compile"), (Window, "recall")]
)
@pytest.mark.parametrize("tenant", ["heavy", "another"])
def test_a_request_is_served_while_another_conversations_work_is_stuck(
    tmp_path, monkeypatch, owner, work, tenant
):
    service, real = service_in(tmp_path), getattr(owner, work)
    is_stuck, may_go_on = threading.Event(), threading.Event()

    def stuck_once(*args, **options):
        if not is_stuck.is_set():
            is_stuck.set()
            assert may_go_on.wait(PATIENCE)
        return real(*args, **options)

    async def both():
        heavy = asyncio.create_task(ask(service, "heavy", context=ContextSettings()))
        await asyncio.to_thread(is_stuck.wait, PATIENCE)
        await asyncio.wait_for(ask(service, tenant, context=ContextSettings()), PATIENCE / 2)
        assert not heavy.done()
        may_go_on.set()
        await heavy

    monkeypatch.setattr(owner, work, stuck_once)
    asyncio.run(both())


def test_work_for_one_conversation_is_done_in_order_and_holds_no_thread_while_it_waits():
    threads, done, may_go_on = TenantThreads(2), [], threading.Event()

    async def work():
        first = threads.run("t", lambda: may_go_on.wait(PATIENCE) and done.append(0), queue="c")
        queued = asyncio.gather(first, *(threads.run("t", done.append, at, queue="c") for at in range(1, 20)))
        await asyncio.sleep(0)
        await threads.run("t", done.append, "other", queue="d")
        may_go_on.set()
        await queued

    asyncio.run(work())
    assert done == ["other", *range(20)]


def test_conversations_that_are_planned_at_once_get_their_own_prompts(tmp_path):
    service, names = service_in(tmp_path), [f"Agent{number}x" for number in range(12)]

    async def agent(name):
        messages = [user(name)]
        for step in range(30):
            await ask(service, "", *messages, name=name)
            messages += [REPLY, user(f"{name} {step}")]

    async def all_agents():
        await asyncio.gather(*map(agent, names))

    asyncio.run(all_agents())
    plain = Server()
    assert all(job.tokens.tolist() == plain.plain(job.turn) for job, _ in service._local._engine.runs)


def test_two_objects_work_out_a_property_at_once():
    meeting = threading.Barrier(2, timeout=PATIENCE)

    class Slow:
        value = cached_property(lambda _: meeting.wait())

    other = threading.Thread(target=lambda: Slow().value)
    other.start()
    assert Slow().value in (0, 1)


def test_a_rendering_gives_its_own_tokens_though_another_thread_renders_meanwhile():
    codec = TokenCodec(lambda text: [9], lambda tokens: "ab", {0: "<s>"}, 0)
    text = codec.spell([0, 1, 2])
    other = threading.Thread(target=codec.spell, args=([0, 3],))
    other.start()
    other.join()
    assert codec.encode(text) == [0, 1, 2]


def test_a_tenant_that_fills_the_ledger_forgets_its_own_turns(tmp_path):
    service = service_in(tmp_path, planner={"ledger_mb": 1})

    async def traffic():
        first = await ask(service, "small")
        for number in range(40):
            await ask(service, "heavy", user(source(number, 3000)))
        return first, await ask(service, "small", user("Hi"), REPLY, user("More"))

    first, second = asyncio.run(traffic())
    assert second.report.conversation == first.report.conversation
    assert service._local.planner_of("heavy").ledger.meter.used <= 1 << 20


def test_a_lock_on_the_store_holds_up_no_plain_request_and_loses_no_route(tmp_path):
    remote = {"big": {"url": "http://127.0.0.1:1/v1", "model": "big"}}
    service = service_in(tmp_path, backends=remote, routes={"models": {"strong": "big"}})
    service.store.put("", [Text("so that the file exists")])
    with closing(sqlite3.connect(tmp_path / "store.sqlite")) as outside:
        outside.execute("BEGIN EXCLUSIVE")
        asyncio.run(ask(service, "", name="c"))
        later = asyncio.run(ask(service, "", user("Hi"), REPLY, user("More"), name="c", model="strong"))
        assert "route_kept" in {change.kind for change in later.report.changes}
        assert service._router._unwritten
    service._router.remember(Turn((user("Other"),)), REPLY).result()
    assert not service._router._unwritten


@pytest.mark.parametrize("headers", [("x-session-affinity", "x-correlation-id"), ("x-correlation-id",)])
def test_a_load_tool_that_trims_its_last_message_has_one_conversation_for_each_id(tmp_path, headers):
    """As `aiperf` replays a trace: a message loses its tail at the next turn, and a short one is gone."""
    service = service_in(tmp_path)

    def said(role, word, cut=0):
        return {"role": role, "content": " ".join([word] * (400 - cut))}

    def turns(task):
        yield [said("user", task)]
        yield [*(known := [said("user", task, 9), said("assistant", "a")]), said("user", "b")]
        yield [*known, said("assistant", "c"), said("assistant", "d")]
        yield [*known, said("assistant", "c"), said("assistant", "d", 5), said("user", "e")]

    for step in zip(*map(turns, "xyz"), strict=True):
        for messages in step:
            turn = Chat({"messages": messages}, dict.fromkeys(headers, messages[0]["content"][0])).turn
            served(service, turn, Options(), Caller("r", None))
    hints = [job.hints for job, _ in service._local._engine.runs]
    assert len({one.conversation for one in hints}) == 3
    assert [one.continues for one in hints[3:]] == [one.lease for one in hints[:-3]]
    assert all(one.may_return for one in hints[0 if len(headers) == 2 else 3 :])


def test_a_gateways_new_correlation_id_parts_no_conversation(tmp_path):
    service, messages, found = service_in(tmp_path), [{"role": "user", "content": "Hi"}], set()
    for number in range(3):
        turn = Chat({"messages": messages}, {"x-correlation-id": str(number)}).turn
        found.add(served(service, turn, Options(), Caller("r", None)).report.conversation)
        messages += [{"role": "assistant", "content": REPLY.text}, {"role": "user", "content": "More"}]
    assert len(found) == 1


def test_a_history_that_is_far_too_long_is_refused_unread(tmp_path, monkeypatch):
    agent, read, tokens = Reducing(tmp_path, longest=50_000, enabled=False), [], Encoder.tokens
    monkeypatch.setattr(Encoder, "tokens", lambda own, text: read.append(len(text)) or tokens(own, text))
    agent.history = [user(source(0, 200_000))]
    with pytest.raises(TooLong) as refusal:
        agent.serve(REPLY)
    assert sum(read) < 40_000 and refusal.value.tokens == pytest.approx(200_000, rel=0.1)
    assert asyncio.run(agent.service.count(*agent.request()))[0] == pytest.approx(200_000, rel=0.01)


def test_a_warm_turn_is_rendered_once_even_with_reduction_and_notes(tmp_path, monkeypatch):
    agent, renders = Reducing(tmp_path, window=50_000, recite_every=0), []
    agent.step("ok")
    agent.system += "\nBe kind."
    agent.step("ok")
    write = type(renderer := agent.planner._prompter.template).write
    monkeypatch.setattr(type(renderer), "write", lambda *args: renders.append(args) or write(*args))
    assert "lines_appended" in agent.step("ok").kinds
    whole = [args for args in renders if args[1][-1].role == "tool"]
    last = list(agent.service.records.accounts[""].turns.values())[-1]
    assert len(whole) == 1 and last.marks.items
