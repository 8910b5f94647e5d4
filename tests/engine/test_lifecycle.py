"""One data folder through three servers: one is stopped by a signal, one loses its engine, one is killed."""

import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, as_tenant, body, eventually, send, written
from support.reducing import source
from support.sdks import Step, request, sdk_response
from support.sockets import create, opened, until
from websockets.exceptions import ConnectionClosed

from warmline.benchmarks import workloads
from warmline.benchmarks.inputs import read_recording
from warmline.benchmarks.servers import COMMANDS, started
from warmline.server import cli
from warmline.server.api.responses_store import ResponseStore
from warmline.server.config import Config
from warmline.server.context.workspace.files import Workspaces
from warmline.server.tenants import tenant_for

pytestmark = pytest.mark.slow

SECRET = "periwinkle"
CONFIG = "[server]\nmax_requests = 4\n[inspector]\nprompts = false\n"
FLAGS = "--load-format dummy --num-gpu-blocks-override 1281 --max-model-len 40000 --shutdown-timeout 600"
# vLLM's defaults, which conftest.py and commands that ran in this process have changed.
WITH_WORKER = ["env", "VLLM_ENABLE_V1_MULTIPROCESSING=1", "VLLM_LOGGING_LEVEL=INFO"]
FILE = "/v1/warmline/workspaces/desk/files/MEMORY.md"
TOOLS = [{"name": "read_file", "parameters": closed()}]
STEPS = [Step(f"c{number}", "read_file", {}, source(number, 600)) for number in range(9)]


@pytest.fixture(scope="module")
def serve(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifecycle")
    (folder / "config.toml").write_text(CONFIG)
    own = "--config config.toml --data-dir data --record traffic.jsonl --api-key one two"

    @contextmanager
    def serve():
        command = [*WITH_WORKER, *COMMANDS["warmline"], random_model, *FLAGS.split(), *own.split()]
        with (
            started(command, folder / "log", folder) as (url, process),
            httpx.Client(base_url=url, timeout=600, **as_tenant("one")) as client,
        ):
            yield SimpleNamespace(client=client, process=process, folder=folder)

    return serve


@pytest.fixture(scope="module")
def first(serve):
    with serve() as server:
        yield server


def stream(stack, client, protocol, tokens=39_000):
    """The rest of a reply's events, once the engine has begun it."""
    made = body(protocol, SECRET, tokens=tokens, ignore_eos=True, stream=True)
    events = written(stack.enter_context(client.stream("POST", PATHS[protocol], json=made)))
    next(event for event in events if "delta" in str(event))
    return events


def last_event(events):
    return list(events)[-1]


def failure(events):
    event = last_event(events)
    return event.get("response", event)["error"]["message"]


def status(client, path):
    with suppress(httpx.TransportError):
        return client.get(path).status_code


def test_a_recording_is_read_by_explain_and_bench(first, random_model, capsys):
    client, file = first.client, first.folder / "traffic.jsonl"
    for turn in range(2):
        for protocol, steps in (("chat", STEPS), ("messages", STEPS[4:])):
            send(client, protocol, request(protocol, f"Read by {protocol}.", steps[: turn + 1], TOOLS))
    earlier = client.post(PATHS["responses"], json=body("responses", "First.")).json()["id"]
    send(client, "responses", body("responses", "Second.", previous_response_id=earlier))
    assert client.post(PATHS["chat"], json={}).status_code == 400

    assert [len(steps) for steps in workloads.replayed(file)] == [2, 2, 2]
    assert all(line.seconds > 0 and line.output_tokens for line in read_recording(file))
    assert "Bearer" not in file.read_text() and file.stat().st_mode & 0o077 == 0
    cli.main(["explain", str(file), "--model", random_model, "--json"])
    explained = json.loads(capsys.readouterr().out)
    assert len(explained["requests"]) == 6 and explained["warmline"]["refused"] == 0
    out = first.folder / "bench"
    cli.main(f"bench --url ours={client.base_url} --api-key one --replay {file} --out {out}".split())
    assert json.loads((out / "results.json").read_text())[file.name]["ours"]["turns"] == 6


def test_a_full_queue_is_a_429_for_its_own_tenant_until_a_client_leaves(first):
    client = first.client
    with ExitStack() as stack:
        running = [stream(stack, client, "chat") for _ in range(4)]
        for protocol in PROTOCOLS:
            refused = client.post(PATHS[protocol], json=body(protocol, "Hi"))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert send(client, "chat", body("chat", "Hi"), **as_tenant("two")).prompt
        assert client.get("/v1/warmline/overview").json()["generating"] == len(running)
    eventually(lambda: client.get("/v1/warmline/overview").json()["generating"] == 0)
    assert send(client, "chat", body("chat", "Hi")).prompt


def test_text_stays_out_of_the_log_and_by_the_setting_out_of_the_inspector(first):
    client = first.client
    for system in (f"{SECRET} goes.\nBe brief.", "Be brief."):
        made = body("chat", SECRET + " word" * 100, TOOLS, system=system)
        send(client, "chat", made, headers={"x-session-id": "private"})
    for bad in ({"temperature": SECRET}, {"stop": [SECRET, ""]}, {"messages": [{"content": SECRET}]}):
        assert client.post(PATHS["chat"], json=body("chat", SECRET) | bad).status_code == 400
    client.put(FILE, content=SECRET)
    assert client.get("/v1/warmline/workspaces/desk/search", params={"query": SECRET}).json()["hits"]

    turn = client.get("/v1/warmline/conversations/private").json()["turns"][-1]
    assert turn["miss"]["cause"] == "system_changed"
    for path in ("overview", "conversations", "conversations/private", f"turns/{turn['id']}"):
        assert SECRET not in client.get(f"/v1/warmline/{path}").raise_for_status().text
    assert status(client, f"/v1/warmline/turns/{turn['id']}/window") == 404
    assert client.post(PATHS["chat"], json=body("chat", f" {SECRET}" * 40_000)).status_code == 400
    shown = client.get("/v1/warmline/failures").json()["failures"]
    assert "too long" in shown[0]["message"] and SECRET not in str(shown)
    log = (first.folder / "log").read_text()
    assert "/desk/search" in log and SECRET not in log


def test_random_weights_end_at_exact_and_check_prints_their_verdicts(first, random_model, capsys):
    def checked(*flags):
        cli.main(["check", random_model, "--data-dir", str(first.folder / "data"), *flags])
        return capsys.readouterr().out

    eventually(lambda: not first.client.get("/v1/warmline/overview").json()["rewrites"]["running"])
    shown = first.client.get("/v1/warmline/overview").json()["rewrites"]
    assert shown["measured"] and not any(one["on"] for one in shown["verdicts"].values())
    assert json.loads(checked(*FLAGS.split(), "--json"))["rewrites"]["verdicts"] == shown["verdicts"]
    assert "fails most of the cases" in checked(*FLAGS.split())
    assert "not measured yet" in checked(*FLAGS.split(), "--hf-overrides", '{"rms_norm_eps": 0.1}')


def test_a_full_disk_costs_the_storing_and_never_the_reply(first):
    def stored(**fields):
        return first.client.post(PATHS["responses"], json=body("responses", "Hi", **fields))

    earlier = stored().json()["id"]
    limits = resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    try:
        whole, streamed = (
            stored(previous_response_id=earlier).json(),
            last_event(written(stored(stream=True))),
        )
        thread = first.client.post(PATHS["messages"], json=body("messages", "Hi", thread={"type": "create"}))
    finally:
        resource.prlimit(first.process.pid, resource.RLIMIT_FSIZE, limits)
    for reply in (whole, streamed["response"], thread.json()):
        assert reply["usage"]["output_tokens"] and "store_failed" in str(reply["warmline"]["changes"])
    missing = stored(previous_response_id=whole["id"])
    assert not whole["store"] and missing.status_code == 404 and "never stored" in missing.text
    assert stored(previous_response_id=earlier).json()["store"]


def loop_step(client, states):
    """One step of a tool loop in each state, by OpenAI's SDK: in a conversation, and over a WebSocket."""
    sdk = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="one")
    states = states or [{"conversation": sdk.conversations.create().id, "input": "Go."}, {"input": "Go."}]
    fields = {
        "tools": [{"type": "function"} | TOOLS[0]],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with sdk.responses.connect() as connection:
        for state, own in zip(states, (None, connection), strict=True):
            reply = sdk_response(sdk, own, fields | state | {"max_output_tokens": 99}, {})
            result = {
                "type": "function_call_output",
                "call_id": reply.output[-1].call_id,
                "output": " ok" * 500,
            }
            yield (
                state | {"input": [result]} | ({"previous_response_id": reply.id} if own else {}),
                reply.usage.input_tokens,
            )


def test_a_signal_drains_a_restart_goes_on_and_a_dead_engine_fails_everything(first, serve):
    reduced = request("chat", "Read them all.", STEPS, TOOLS, warmline={"context": {"window": 5000}})
    reduced |= {"return_token_ids": True}
    before = first.client.post(PATHS["chat"], json=reduced).json()
    first.client.put(FILE, content=SECRET)
    stored = first.client.post(PATHS["responses"], json=body("responses", " word" * 200)).json()["id"]
    states = None
    for _ in range(2):
        states, prompts = zip(*loop_step(first.client, states), strict=True)
    with ExitStack() as stack:
        endless = stream(stack, first.client, "chat")
        idle, busy = (stack.enter_context(opened(first.client)) for _ in range(2))
        create(busy, "Hi", tokens=300, ignore_eos=True)
        until(busy, "response.output_text.delta")
        short = stream(stack, first.client, "messages", tokens=300)
        os.killpg(first.process.pid, signal.SIGTERM)  # as systemd does
        *_, ended, _ = short
        assert ended["usage"]["output_tokens"] == 300
        assert until(busy)["response"]["usage"]["output_tokens"] == 300
        for socket in (idle, busy):
            with pytest.raises(ConnectionClosed, match="1012"):
                until(socket)
        eventually(lambda: status(first.client, "/health") is None)
        first.process.terminate()
        assert "stopping" in failure(endless)
    assert first.process.wait() == 0
    assert not list((first.folder / "data").rglob("*.sqlite-*"))  # so a copy of the .sqlite files is whole

    with serve() as second, ExitStack() as stack:
        client = second.client
        assert client.get("/v1/warmline/overview").json()["rewrites"]["measured"]
        after = client.post(PATHS["chat"], json=reduced).json()
        assert "result_offloaded" in str(after["warmline"]["changes"])
        assert after["prompt_token_ids"] == before["prompt_token_ids"] and client.get(FILE).text == SECRET
        assert (
            send(client, "responses", body("responses", "Go on.", previous_response_id=stored)).prompt > 200
        )
        assert all(
            now > then + 400 for (_, now), then in zip(loop_step(client, states), prompts, strict=True)
        )
        assert workloads.replayed(second.folder / "traffic.jsonl")[0][0].path == PATHS["chat"]

        streams = [stream(stack, client, protocol) for protocol in PROTOCOLS]
        children = psutil.Process(second.process.pid).children()
        next(child for child in children if "EngineCore" in child.name() + "".join(child.cmdline())).kill()
        assert all(map(failure, streams))
        assert status(client, "/health") in (503, None)
        assert second.process.wait() == 1
        assert "Measured the rewrites" not in (second.folder / "log").read_text()


def test_a_kill_during_writes_loses_nothing_that_was_acknowledged(serve):
    responses, files = [], []

    def write(client, worker):
        with suppress(httpx.TransportError):
            while True:
                made = body("responses", "Hi", tokens=1, metadata={"pad": "x" * 200_000}, stream=worker == 0)
                reply = client.post(PATHS["responses"], json=made).raise_for_status()
                responses.append(
                    (last_event(written(reply))["response"] if made["stream"] else reply.json())["id"]
                )
                client.put(f"{FILE}.{(path := f'{worker}.{len(files)}')}", content=SECRET).raise_for_status()
                files.append(f"MEMORY.md.{path}")

    with serve() as server, ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(write, server.client, worker) for worker in range(3)]
        try:
            eventually(lambda: len(responses) > 30)
        finally:
            server.process.kill()
    assert [writer.result() for writer in writers] == [None] * 3
    folder, tenant = server.folder / "data", tenant_for("one")
    (store := ResponseStore(folder, Config())).check()
    desk = Workspaces(folder / "workspaces", Config().workspaces).get(tenant, "desk")
    assert all(store.get(tenant, one) for one in responses) and {desk.text(one) for one in files} == {SECRET}
