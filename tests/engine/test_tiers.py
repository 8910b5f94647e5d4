"""The default model with tiers in RAM and on disk, through a flood, a kill and a restart."""

import os
import signal
from contextlib import ExitStack, contextmanager
from glob import glob
from pathlib import Path
from random import Random
from types import SimpleNamespace

import httpx
import pytest
from support.http import PATHS, as_tenant, eventually, gauge
from support.models import GRANITE

from warmline.benchmarks.servers import COMMANDS, started
from warmline.scheduler.files import owner_of
from warmline.server.tenants import tenant_for

pytestmark = pytest.mark.slow

FLAGS = "--prefix stable --num-gpu-blocks-override 65 --max-model-len 2000 --api-key one two"
FLAGS += " --kv-offloading-size 1 --kv-disk-size 2"
RULES = " ".join(f"Rule {number}: shelf {number} holds {number * 7} boxes." for number in range(90))
QUESTIONS = ["How many boxes are on shelf 3?", "And on shelf 5?", "And on shelf 8?", "And on shelf 9?"]


class Chat:
    """A chat with a clock above its rules. Each has a cache of its own, and all get the same prompts."""

    def __init__(self, name):
        self.name, self.history = name, []

    def ask(self, client, key="one"):
        turn = len(self.history) // 2
        system = {"role": "system", "content": f"Current time: 09:1{turn}:00\n\n{RULES}"}
        self.history.append({"role": "user", "content": QUESTIONS[turn]})
        request = {"messages": [system, *self.history], "cache_salt": self.name, "max_tokens": 12}
        request |= {"temperature": 0, "logprobs": True}
        headers = as_tenant(key)["headers"] | {"x-session-id": self.name}
        reply = client.post(PATHS["chat"], json=request, headers=headers).raise_for_status().json()
        (choice,) = reply["choices"]
        self.history.append({"role": "assistant", "content": choice["message"]["content"]})
        return SimpleNamespace(
            text=choice["message"]["content"],
            logprobs=[token["logprob"] for token in choice["logprobs"]["content"]],
            prompt=reply["usage"]["prompt_tokens"],
            cached=reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            **reply["warmline"]["cached_in"],
        )

    def begun(self, client):
        for _ in range(2):
            self.ask(client)
        return self


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiers")


def files_of(folder, name):
    """The server may be deleting them, and `Path.glob` fails when a folder goes while it looks."""
    pattern = f"cache/*/0/{owner_of(tenant_for('one'), name)}/*"
    return [folder / path for path in glob(pattern, root_dir=folder)]


@contextmanager
def serving(folder):
    command = ["env", "VLLM_LOGGING_LEVEL=INFO", *COMMANDS["warmline"], GRANITE, *FLAGS.split()]
    with (
        started([*command, "--data-dir", str(folder)], folder / "log") as (url, process),
        httpx.Client(base_url=url, timeout=600, **as_tenant("one")) as client,
    ):
        client.process = process
        yield client


@pytest.fixture(scope="module")
def first(folder):
    """The server before the restart, and the third turn of a chat that never left the GPU."""
    named = set(Path("/dev/shm").glob("vllm_offload*"))
    with ExitStack() as stack:
        client = stack.enter_context(serving(folder))
        client.stop, client.left_in_shm = stack.close, set(Path("/dev/shm").glob("vllm_offload*")) - named
        Chat("teaches where the clock is").begun(client)
        client.expected = Chat("stays").begun(client).ask(client)
        client.chats = {name: Chat(name).begun(client) for name in ("restarted", "damaged", "deleted")}
        yield client


@pytest.fixture(scope="module")
def second(first, folder):
    chats = first.chats
    is_saved = lambda name: any("turns" in file.parts for file in files_of(folder, name))  # noqa: E731
    eventually(lambda: all(map(is_saved, chats)))
    os.kill(first.process.pid, signal.SIGKILL)
    first.stop()
    first.modes = [path.stat().st_mode for path in (folder / "cache").rglob("*")]  # while nothing writes
    blocks = sorted(
        (one for one in files_of(folder, "damaged") if "blocks" in one.parts), key=os.path.getmtime
    )
    data = bytearray(blocks[20].read_bytes())
    data[len(data) // 2] ^= 0x40
    blocks[20].write_bytes(data)
    blocks[30].unlink()
    with serving(folder) as client:
        yield client


def assert_same(reply, expected):
    assert reply.cached >= 0.9 * reply.prompt and reply.cached == expected.cached
    assert (reply.prompt, reply.text) == (expected.prompt, expected.text)
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_the_self_test_covers_the_tiers_and_their_memory_has_no_name(first, folder):
    (line,) = (line for line in (folder / "log").read_text().splitlines() if "Self-test passed" in line)
    assert line.endswith("tiers") and not first.left_in_shm
    assert gauge(first, "warmline_disk_tier_tokens") > gauge(first, "warmline_ram_tier_tokens") > 2000


def test_after_a_flood_a_chat_comes_back_from_ram_with_the_same_answer(first):
    chat = Chat("flooded").begun(first)
    flood = {"prompt": Random(0).choices(range(300, 9000), k=1990), "max_tokens": 1}
    assert first.post("/v1/completions", json=flood, **as_tenant("two")).is_success
    reply = chat.ask(first)
    assert_same(reply, first.expected)
    assert first.expected.gpu == reply.cached and reply.ram >= reply.cached - 64 and not reply.disk
    assert gauge(first, "warmline_loaded_tokens_total", tier="ram") == reply.ram


def test_after_a_kill_a_chat_comes_back_from_disk_with_the_same_answer(first, second):
    reply = first.chats["restarted"].ask(second)
    assert_same(reply, first.expected)
    assert reply.disk == reply.cached


def test_a_damaged_or_missing_block_costs_a_recompute(first, second):
    reply = first.chats["damaged"].ask(second)
    assert reply.cached == reply.disk == pytest.approx(20 * 32, abs=3 * 32)  # files of one time sort anyhow
    assert reply.text == first.expected.text


def test_another_tenant_finds_nothing(second):
    assert Chat("restarted").ask(second, "two").cached == 0


def test_the_files_are_private_and_go_with_their_conversation(first, second, folder):
    assert {mode & 0o077 for mode in first.modes} == {0}
    assert {file.parts[-4] for file in files_of(folder, "deleted")} == {"blocks", "turns"}
    assert second.delete("/v1/warmline/conversations/deleted").is_success
    eventually(lambda: not files_of(folder, "deleted"))
    assert files_of(folder, "restarted") and " ERROR " not in (folder / "log").read_text()
