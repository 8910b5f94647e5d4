"""Images in a window count at their size, and are offloaded and read back like any result."""

from dataclasses import replace

import pytest
from support.reducing import Reducing, call

from warmline.server.context.store import REFERENCE


@pytest.fixture
def agent(tmp_path):
    agent = Reducing(tmp_path, "pictures", window=2500)
    (agent.engine.placeholder,) = agent.planner.encoder.tokens("<|unused_1|>")
    return agent


def shoot(agent, url):
    served = agent.step("A screen.", "read_file", path="screen")
    parts = {"type": "text", "text": "A screen."}, {"type": "image_url", "image_url": {"url": url}}
    agent.history[-1] = replace(agent.history[-1], media=parts)
    return served


def shown(agent):
    return [url for _, url, _ in agent.engine.runs[-1][0].images]


def test_old_images_leave_the_window_and_the_model_can_see_one_again(agent):
    urls = [f"data:image/png;base64,{number:04}" for number in range(20)]
    served = [shoot(agent, url) for url in urls]
    assert agent.peak <= 2500 and len(served[3].tokens) - len(served[2].tokens) in range(200, 260)
    assert urls[0] not in shown(agent) and shown(agent)[-1] == urls[-2]
    first = next(message for message in agent.window.messages if message.change == "result_offloaded")
    before, reference = shown(agent), REFERENCE.findall(first.text)[-1]
    agent.step("ok", looks=[call("store_read", name=reference)])
    assert shown(agent)[-1] == agent.store.get("", reference) and shown(agent)[-1] in set(urls) - set(before)
    assert agent.look("store_grep", pattern="base64") == "Nothing matches."


def test_a_link_is_never_stored_so_no_result_can_have_one_fetched(agent):
    for number in range(5):
        shoot(agent, f"http://localhost/{number}.png")
    assert not any(message.change == "result_offloaded" for message in agent.window.messages)


def test_an_image_that_only_vllm_can_take_is_served_plainly(agent, monkeypatch):
    async def unknown(url, tenant):
        return None

    monkeypatch.setattr(agent.engine, "image", unknown)
    agent.settings = None
    shoot(agent, "data:image/png;base64,AAAA")
    assert agent.step("ok").tokens is None and "served_plainly" in agent.changes
