"""The measuring gives way to clients."""

import asyncio
from contextlib import asynccontextmanager

from support.agent import Server

from warmline.server.measuring import runner
from warmline.server.measuring.runner import Measuring
from warmline.server.measuring.verdicts import Verdicts, load
from warmline.server.turn import Message


class Backend:
    """It answers nothing until `may_answer` is set."""

    def __init__(self):
        self.running, self.is_recording, self.may_answer = 0, True, asyncio.Event()
        self.rewrites = {}

    @asynccontextmanager
    async def unrecorded(self):
        self.is_recording = False
        yield
        await asyncio.sleep(0.01)
        self.is_recording = True

    async def answer(self, plan, prefills, adapter):
        assert not self.is_recording
        self.running += 1
        try:
            await self.may_answer.wait()
            return Message("assistant")
        finally:
            self.running -= 1


def test_a_request_finds_the_engine_free_and_recording_and_the_cases_are_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_QUIET_S", 0.01)

    async def main():
        measuring = Measuring(backend := Backend(), is_cpu=True)
        measuring.adopt(Verdicts())
        await measuring.start(Server().planner, tmp_path / "v.json", 0)
        while not backend.running:
            await asyncio.sleep(0.01)
        async with measuring.paused():
            backend.may_answer.set()
            for _ in range(10):
                assert not backend.running and backend.is_recording and not measuring.verdicts[""].verdicts
                await asyncio.sleep(0.01)
        await measuring._tasks[""]
        return measuring.verdicts[""]

    assert asyncio.run(main()).measured and load(tmp_path / "v.json").measured


def test_a_gpus_start_waits_for_the_verdicts():
    async def main():
        measuring = Measuring(backend := Backend(), is_cpu=False)
        measuring.adopt(Verdicts())
        backend.may_answer.set()
        await measuring.start(Server().planner, None, 60)
        return measuring.verdicts[""]

    assert asyncio.run(main()).measured
