"""A client's schema costs bounded time and memory, and is never taken as met for that reason."""

import asyncio
import threading

from support.reducing import Reducing, call

from warmline.server.backends import output
from warmline.server.backends.idle import IdleWork
from warmline.server.masking import compiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import Mask
from warmline.server.masking.validation import violation
from warmline.server.turn import Message, Tool

SLOW = {"type": "string", "pattern": r"^(?!b)(a|a)+$"}


def test_a_pattern_that_times_out_is_a_violation():
    assert violation("aaa", SLOW, SLOW) is None
    for schema in (SLOW, {"not": SLOW}):
        assert "took too long" in violation("a" * 40 + "!", schema, schema, seconds=0.01)


def test_a_call_is_checked_off_the_event_loop(tmp_path, monkeypatch):
    agent, threads = Reducing(tmp_path, enabled=False), []
    monkeypatch.setattr(output, "violation", lambda *_: threads.append(threading.current_thread()))
    agent.tools = [Tool("run", parameters={"properties": {"text": SLOW}})]
    agent.serve(Message("assistant", calls=(call("run", text="a"),)))
    assert threads and threading.current_thread() not in threads


def test_the_compilers_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", 100_000, raising=False)
    masks = compiler.MaskCompiler(FORMATS["hermes"])
    for number in range(20):
        tool = Tool("run", parameters={"properties": {"text": {"const": f"{number}" + "x" * 20_000}}})
        masks.compile(Mask("auto", (tool,), 1, narrowed=False))
    assert 0 < sum(len(one.grammar.text) for one in masks._schemas.values()) <= 100_000


def test_forgetting_a_conversation_cancels_its_prefill_and_no_others():
    async def run():
        idle, begun, done = IdleWork(), asyncio.Event(), asyncio.Event()

        async def endless():
            begun.set()
            await asyncio.Event().wait()

        async def other():
            done.set()

        with idle.running("any"):
            idle.add("forgotten", endless)
            idle.add("other", other)
        await begun.wait()
        idle.drop("forgotten")
        return await asyncio.wait_for(done.wait(), 30)

    assert asyncio.run(run())
