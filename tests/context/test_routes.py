"""Which backend gets what, and how many forks it gets at once."""

import asyncio
from dataclasses import replace

import pytest
from support.agent import tool, user

from warmline.server.backends.backend import Caller
from warmline.server.config import Config, StoreSettings
from warmline.server.context.sizes import Sizes
from warmline.server.context.store import Store
from warmline.server.context.tools import ServerTools
from warmline.server.reply import End, Ending, Usage
from warmline.server.serving.fork_points import ForkPoint
from warmline.server.serving.forks import Forks, Tasks
from warmline.server.serving.routing import Router
from warmline.server.threads import TenantThreads
from warmline.server.turn import Conversation, Message, Turn

BACKENDS = {name: {"url": "http://127.0.0.1:1/v1", "model": name} for name in ("big", "small")}
REPLY = Message("assistant", ("Hello.",))


class Echo:
    longest, running, most = 1000, 0, 0

    def interjecting_role(self, turn):
        return "user"

    async def start(self, order):
        self.running += 1
        self.most = max(self.most, self.running)
        while self.most < 10:
            await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        self.running -= 1
        return self.events(order.turn.messages[-1].text.split()[-1])

    async def events(self, text):
        yield End((Ending(Message("assistant", (text,)), "stop", None),), Usage(), {})


def router(folder, local=None, **routes):
    config = Config.model_validate({"backends": BACKENDS, "routes": routes})
    return Router(config, local or Echo(), Store(folder / "store.sqlite", StoreSettings()))


def test_each_job_has_its_route_or_follows_the_conversation(tmp_path):
    local, turn = Echo(), Turn((), model="strong")
    routes = router(tmp_path, local, forks="small", models={"strong": "big"})
    assert routes.for_summaries(turn) is routes.backend(turn) is not routes.for_forks(turn)
    assert routes.for_summaries(Turn(())) is local is not routes.for_forks(Turn(()))
    with pytest.raises(ValueError, match=r"routes\.models\.x: there is no backend 'huge'"):
        router(tmp_path, models={"x": "huge"})


@pytest.mark.parametrize(
    ("messages", "conversation", "tenant", "model"),
    [
        ((user("Hi"), REPLY, user("More")), "c", "", "strong"),
        ((user("A summary"), Message("assistant", ("Other.",)), user("More")), "c", "", "strong"),
        ((user("Make a title"),), "c", "", "local"),
        ((user("Hi"), REPLY, user("More")), "another", "", "local"),
        ((user("Hi"), REPLY, user("More")), "c", "two", "local"),
    ],
)
def test_a_route_outlives_a_restart_and_binds_no_other_conversation(
    tmp_path, messages, conversation, tenant, model
):
    first = Turn((user("Hi"),), (tool("a"),), model="strong", name="c", conversation=Conversation("c"))
    router(tmp_path, models={"strong": "big"}).remember(first, REPLY).result()
    later = replace(first, messages=messages, model="local", name=conversation, tenant=tenant)
    later = replace(later, conversation=Conversation(conversation))
    assert router(tmp_path, models={"strong": "big"}).settled(later).model == model
    assert router(tmp_path, models={"strong": "small"}).settled(later).model == "local"


def test_a_conversation_runs_ten_forks_at_once_and_each_result_is_checked(tmp_path):
    backend = Echo()
    forks, tools = (
        Forks(router(tmp_path, backend), TenantThreads()),
        ServerTools(None, "", Sizes(len), 99, 1),
    )
    parent = ForkPoint(Turn((user("Hi"),)), REPLY, tools)
    tasks = Tasks([*map(str, range(10)), "-1", "x"], schema={"minimum": 0})

    async def twice():
        return await asyncio.gather(*(forks.run(parent, tasks, Caller("", None)) for _ in range(2)))

    *good, negative, text = asyncio.run(twice())[1]
    assert backend.most == 10 and [result.output for result in good] == list(range(10))
    assert "minimum" in str(negative.error) and "not JSON" in str(text.error)
