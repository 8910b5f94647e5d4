"""64 agents at once, with disconnects and bad requests. SOAK=1200 runs it for twenty minutes."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

import httpx
import numpy as np
import psutil
import pytest
from support.families import FAMILIES, seeing
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, as_tenant, eventually, gauge, one_call, written
from support.pictures import part, picture, words
from support.reducing import source
from support.sdks import Sdks, Step, request

pytestmark = pytest.mark.slow

SECONDS = int(os.environ.get("SOAK", 20))
AGENTS, KEYS, ROOT = 64, ("one", "two"), "/v1/warmline"
CONFIG = """
planner = { ledger_mb = 16, responses_mb = 4, parents_mb = 8 }  # so that a soak fills them
inspector = { memory_mb = 8 }
"""
PARAMETERS = closed(path={"enum": ["src/main.py", "src/tests/test_main.py"]})
TOOLS = [{"name": name, "parameters": PARAMETERS} for name in ("read_file", "run", "edit")]
EXTRAS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20},
    {"cache_control": {"type": "ephemeral"}},
    {"warmline": {"context": {"window": 3000, "result_tokens": 200, "max_steps": 0}}},
    {"warmline": {"volatile": ["^Branch: .*"]}},
    {"warmline": {"workspace": "soak", "tools": {"allow": ["r*"]}}},
]
OF_A_TURN = ("Turn", "Plan", "Entry", "Job", "Run", "Timeline", "Window", "Served", "ForkPoint", "Visit")
BAD = [
    {"temperature": -1},
    {"tool_choice": 7},
    {"warmline": {"no": 1}},
    {"model": "none"},
    {"tools": [7]},
]


@pytest.fixture(scope="module")
def client(start, tmp_path_factory):
    """A model with random weights that takes images, and speculation."""
    if not FAMILIES:
        pytest.skip("the outside data is not in ../shared")
    (config := tmp_path_factory.mktemp("soak") / "warmline.toml").write_text(CONFIG)
    flags = (
        "--load-format dummy --served-model-name tiny --max-model-len 16000 --api-key one two --speculate on"
    )
    flags += f" --num-gpu-blocks-override 1281 --mm-processor-cache-gb 0.02 --config {config} --prefix stable"
    options = ["--default-chat-template-kwargs", '{"enable_thinking": false}']
    options += ["--middleware", "support.census.Census"]
    under = ["env", f"PYTHONPATH={Path(__file__).parents[1]}"]
    with start(seeing(config.with_name("model")), *flags.split(), *options, under=under) as client:
        yield client


def with_image(protocol, made, url):
    task = made["input" if protocol == "responses" else "messages"][0]
    task["content"] = [words(task["content"], protocol), part(url, protocol)]


def with_clock(protocol, made, text):
    if protocol == "chat":
        return {"messages": [{"role": "system", "content": text}, *made["messages"]]}
    return {"system" if protocol == "messages" else "instructions": text}


class Agent:
    def __init__(self, number, client, sdks, deadline, started):
        self.draw, self.key, self.deadline = random.Random(number), KEYS[number % 2], deadline
        self.client, self.sdks, self.counts, self.started = client, sdks, Counter(), started

    def work(self):
        while time.monotonic() < self.deadline:
            self.converse(self.draw, f"soak-{token_hex(6)}")
        return self

    def converse(self, draw, name):
        self.started.append((self.key, name))
        protocol, extras, steps = draw.choice(PROTOCOLS), draw.choice(EXTRAS), []
        self.headers = as_tenant(self.key)["headers"] | {"x-session-id": name, "connection": "close"}
        image = draw.random() < 0.3 and picture(f"#{token_hex(3)}", (64, 96))
        for turn in range(draw.randint(1, 8)):
            if time.monotonic() > self.deadline:
                return
            task = f"{name} @notes.md\n{source(name, 300)}"
            made = request(
                protocol, task, steps, draw.sample(TOOLS, 3), tokens=80, **extras | one_call(protocol)
            )
            if image:
                with_image(protocol, made, image)
            made |= with_clock(
                protocol, made, f"It is 09:0{turn}.\nBranch: {draw.choice(['main', 'fix', 'docs'])}"
            )
            self.disturb(draw, name, PATHS[protocol], made)
            reply = self.sdks.under(name, self.key).send(protocol, made, stream := draw.random() < 0.5)
            self.counts.update(["turns", *reply.kinds & {"text_floated", "served_plainly"}])
            self.counts.update(
                {"with an image": int(bool(image)), "streamed calls": len(reply.calls) if stream else 0}
            )
            for id, tool, arguments in reply.calls:
                steps.append(Step(id, tool, arguments, source(id, draw.choice([30, 300]))))
        if draw.random() < 0.5:
            self.ask("DELETE", f"{ROOT}/conversations/{name}")

    def disturb(self, draw, name, path, made):
        match draw.randrange(16):
            case 0:
                assert self.ask("POST", path, json=made | draw.choice(BAD)).is_client_error
            case 1:
                assert self.ask("POST", path, content=b'{"messages": [').is_client_error
            case 2:  # before the reply
                with suppress(httpx.TimeoutException):
                    self.ask("POST", path, json=made, timeout=draw.uniform(0.01, 0.5))
                self.counts["disconnects"] += 1
            case 3:  # in the middle of it
                with self.client.stream(
                    "POST", path, json=made | {"stream": True}, headers=self.headers
                ) as reply:
                    self.counts.update([reply.status_code, "disconnects"])
                    next(written(reply))
            case 4:
                self.ask(
                    "POST", f"{ROOT}/conversations/{name}/fork", json={"tasks": ["a", "b"], "max_tokens": 4}
                )
            case 5:
                self.ask(
                    "PUT", f"{ROOT}/workspaces/soak/files/{draw.choice(['MEMORY', 'notes'])}.md", content=name
                )
            case 6:
                self.ask("GET", f"{ROOT}/{draw.choice(['overview', f'conversations/{name}'])}")
            case 7:
                other = f"{ROOT}/conversations/{draw.choice(self.started[-AGENTS:])[1]}/steer"
                self.ask("POST", other, json={"message": "Be quick."})

    def ask(self, method, path, **options):
        response = self.client.request(method, path, headers=self.headers, **options)
        self.counts[response.status_code] += 1
        return response


def settled(client, more=()):
    """The leases that are left once every conversation is deleted, and no block is in use outside them."""
    for key in KEYS:
        listed = client.get(f"{ROOT}/conversations?limit=999999", **as_tenant(key)).json()["conversations"]
        for name in [one["id"] for one in listed] + [name for own, name in more if own == key]:
            client.delete(f"{ROOT}/conversations/{quote(name, safe='')}", **as_tenant(key))
        overview = client.get(f"{ROOT}/overview", **as_tenant(key)).json()
        assert (overview["waiting"], overview["generating"]) == ([], 0)
    client.post(
        "/v1/completions", json={"prompt": "The engine takes its messages in order.", "max_tokens": 1}
    )
    eventually(lambda: client.get(f"{ROOT}/overview").json()["pool"]["running"] == 0)
    return gauge(client, "warmline_leases")


def test_mixed_traffic_gives_no_5xx_and_leaks_nothing(client):
    sdks, before, server = Sdks(client), settled(client), psutil.Process(client.pid)
    processes = [server, *server.children(recursive=True)]
    started, memory = [], []
    agents = [Agent(number, client, sdks, time.monotonic() + SECONDS, started) for number in range(AGENTS)]
    with ThreadPoolExecutor(AGENTS) as threads:
        working = [threads.submit(agent.work) for agent in agents]
        for _ in range(20):
            time.sleep(SECONDS / 20)
            memory.append([process.memory_info().rss >> 20 for process in processes])
        counts = sum((one.result().counts for one in working), Counter())
    left = settled(client, started)
    counts["drafts"] = gauge(client, "vllm:spec_decode_num_draft_tokens_total")
    print(f"\n{dict(counts)}, leases {before} -> {left}, MB by process:\n{np.array(memory).T}")

    assert not [status for status in counts if isinstance(status, int) and status >= 500]
    assert counts["turns"] >= AGENTS and counts["disconnects"] and counts[400]
    assert all(counts[kind] for kind in ("with an image", "streamed calls", "text_floated", "drafts"))
    assert (
        not counts["served_plainly"]
        and left <= before
        and gauge(client, "warmline_planner_faults_total") == 0
    )
    # Every conversation is deleted, so only what the last requests left in a thread or a socket may be alive.
    alive = client.get("/ping", headers={"census": "1"}).json()
    print(alive)
    assert alive["TurnIndex"] and max(alive.get(kind, 0) for kind in OF_A_TURN) <= 8 < counts["turns"]
    growth = np.divide(memory[-1], memory[10])  # of each process, in the second half
    assert SECONDS < 1200 or growth.max() < 1.03  # a short run is still filling the caches
