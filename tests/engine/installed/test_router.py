"""Two real replicas on one data folder, behind the docs' router."""

import asyncio
import json
import socket
from collections import Counter

import httpx
import pytest
from support.http import PATHS, body, eventually, forget_all, gauge, kept, send
from support.router import routing
from support.sockets import opened, respond

from warmline.benchmarks import workloads
from warmline.benchmarks.replay import Load, connect, replay, timed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def router(replicas, tmp_path_factory):
    with routing([url for url, _ in replicas.values()], tmp_path_factory.mktemp("router")) as client:
        yield client


@pytest.fixture(scope="module")
def each(replicas):
    return [httpx.Client(base_url=url, timeout=600) for url, _ in replicas.values()]


def hit_rate(samples):
    assert [sample.error for sample in samples if sample.error] == []
    return sum(sample.cached for sample in samples) / sum(sample.prompt for sample in samples)


def test_each_recorded_client_keeps_its_replica_and_they_spread_out(router, each, data):
    def served():
        return [gauge(replica, "warmline_prompt_tokens_total") for replica in each]

    async def replayed(url):
        samples, places = [], []
        async with connect(url) as client:
            for file in sorted((data / "clients").glob("*.jsonl")):
                before = served()
                for line in map(json.loads, file.read_text().splitlines()):
                    limit = "max_output_tokens" if "responses" in line["path"] else "max_tokens"
                    made = line["body"] | {"model": "tiny", "stream": True, "cache_salt": url[-5:], limit: 1}
                    made |= {"stream_options": {"include_usage": True}, "max_completion_tokens": None}
                    step = workloads.Step(made, line["path"], line["headers"])
                    samples.append(await timed(client, step, made, 0, 0))
                places.append(tuple(now > then for now, then in zip(served(), before, strict=True)))
        return hit_rate(samples), Counter(places)

    before = served()
    routed, places = asyncio.run(replayed(str(router.base_url)))
    tokens = [now - then for now, then in zip(served(), before, strict=True)]
    alone, _ = asyncio.run(replayed(str(each[0].base_url)))
    print(f"\nhit rate {routed:.1%}, against {alone:.1%} on one replica; tokens {tokens}")
    assert places.keys() == {(True, False), (False, True)} and min(tokens) >= sum(tokens) / 3
    assert routed >= 0.95 * alone > 0.7


def test_new_conversations_avoid_a_full_replica_and_none_moves(router, each):
    def served():
        return [gauge(replica, "warmline_prompt_tokens_total") for replica in each]

    def run(client, conversations):
        async def replayed():
            async with connect(str(client.base_url)) as own:
                return await replay(own, conversations, Load(1, 2), lambda: None)

        before = served()
        samples, _ = asyncio.run(replayed())
        return hit_rate(samples), [now > then for now, then in zip(served(), before, strict=True)]

    for replica in each:
        forget_all(replica)
    (old,) = workloads.generated(1, 4, 1500, 50, "old")
    full = run(router, [old[:2]])[1].index(True)
    run(each[full], workloads.generated(5, 1, 8000, 50, "filling"))
    eventually(lambda: router.weights()[full] == 0 and router.weights()[1 - full] > 50)

    routed, places = run(router, workloads.generated(8, 6, 1500, 50, "new"))
    assert places == [full == 1, full == 0] and run(router, [old[2:]])[1] == [full == 0, full == 1]
    alone, _ = run(each[1 - full], workloads.generated(8, 6, 1500, 50, "alone"))
    print(f"\nhit rate {routed:.1%}, against {alone:.1%} on one replica")
    assert routed >= alone - 0.02 > 0.7


def test_a_conversation_and_a_websocket_go_through_the_router(router):
    for task in range(4):
        own = router.post("/v1/conversations", json={}).json()["id"]
        first = send(router, "responses", body("responses", f"{task}" + " own" * 500, conversation=own))
        assert send(router, "responses", body("responses", "Go on.", conversation=own)).cached >= kept(
            first.prompt
        )
        with opened(router) as connection:
            response = respond(connection, f"{task}" + " socket" * 500)
        later = body("responses", "Go on.", previous_response_id=response["id"])
        assert send(router, "responses", later).cached >= kept(response["usage"]["input_tokens"])


def test_a_chain_of_responses_and_its_forks_stay_with_their_cache(router):
    for task in range(6):
        first = router.post(PATHS["responses"], json=body("responses", f"{task}" + " word" * 500)).json()
        second = send(router, "responses", body("responses", "Go on.", previous_response_id=first["id"]))
        assert second.cached >= kept(first["usage"]["input_tokens"])
        route = f"/v1/warmline/conversations/{second.report['conversation']}/fork"
        assert router.post(route, json={"tasks": ["Count."], "max_tokens": 1}).is_success


def test_with_no_keys_a_foreign_name_is_refused_but_not_the_probes_or_the_routers_own(router, each):
    def status(client, host, path="/v1/warmline/overview"):
        return client.get(path, headers={"host": host}).status_code

    for client in (each[0], router):
        known = "localhost:8000", "10.0.0.7:8000", "gpu.example", socket.gethostname()
        assert [status(client, host) for host in (*known, "foreign.example")] == [200] * 4 + [403]
    assert status(router, "warmline:8000") == status(router, "warmline.agents.svc.cluster.local") == 200
    assert status(router, "warmline.foreign.example") == 403 and status(each[0], "pod.svc", "/health") == 200
    refused = each[0].put("/v1/warmline/workspaces/a/files/MEMORY.md", headers={"host": "foreign.example"})
    assert "--allowed-hosts" in refused.json()["error"]["message"]


def test_what_one_replica_stores_the_other_finds(each):
    one, two = each
    file = "/v1/warmline/workspaces/desk/files/MEMORY.md"
    one.put(file, content="Use tabs.")
    assert two.get(file).text == "Use tabs." and two.delete("/v1/warmline/workspaces/desk").is_success
    assert one.put(file, content="Use spaces.").is_success and two.get(file).text == "Use spaces."

    first = one.post(PATHS["responses"], json=body("responses", " word" * 500)).json()
    assert send(two, "responses", body("responses", "Go on.", previous_response_id=first["id"])).prompt > 500
    assert (
        two.delete(route := f"/v1/responses/{first['id']}").is_success and one.get(route).status_code == 404
    )
    message = one.post(
        PATHS["messages"], json=body("messages", " word" * 500, thread={"type": "create"})
    ).json()
    thread = {"type": "continue", "previous_message_id": message["id"]}
    assert send(two, "messages", body("messages", "Go on.", thread=thread)).prompt > 500


def test_no_request_fails_when_a_replica_stops(router, replicas):
    made = workloads.disturbed(workloads.generated(8, 6, 1500, 50, "router"), "clock")
    ticks = iter(range(len(made) * 6))

    async def run():
        async with connect(str(router.base_url)) as client:
            return await replay(client, made, Load(1, 2), lambda: next(ticks) == 8 and replicas["git"][1]())

    assert hit_rate(asyncio.run(run())[0]) > 0.7
