"""The router's rules, in real HAProxy with stubs for replicas."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from support.http import PATHS, PROTOCOLS, body, eventually
from support.router import routing

from warmline.benchmarks.servers import free_port
from warmline.server.api.common import new_id


class Stub(BaseHTTPRequestHandler):
    def parse_request(self):
        if self.raw_requestline != b"room\n":
            return super().parse_request()
        self.wfile.write(b"%d%%\n" % self.server.weight)
        return False

    def do_POST(self):
        size = len(self.rfile.read(int(self.headers.get("content-length", 0))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps([self.server.server_port, self.headers["x-warmline-route"], size]).encode()
        )

    do_GET = do_POST

    def log_message(self, *args):
        pass


@contextmanager
def replica(weight=100, port=0):
    with ThreadingHTTPServer(("127.0.0.1", port), Stub) as stub:
        stub.weight, stub.address = weight, f"127.0.0.1:{stub.server_port}"
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield stub
        finally:
            stub.shutdown()


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    with replica() as one, replica() as two, routing([one.address, two.address], folder) as client:
        yield client


def place(router, made, path=PATHS["chat"], **headers):
    return tuple(router.post(path, json=made, headers=headers).raise_for_status().json()[:2])


@pytest.mark.parametrize("name", ["abc", "a b, c+d/agent"])
def test_an_id_leads_to_one_place_wherever_it_stands(router, name):
    headers = ("x-claude-code-session-id", "thread-id", "x-session-id", "session-id", "x-session-affinity")
    places = {place(router, body("chat", header), **{header: name}) for header in headers}
    places |= {
        place(router, body("chat", field) | {field: name}) for field in ("session_id", "prompt_cache_key")
    }
    places.add(place(router, {}, f"/v1/warmline/conversations/{quote(name, safe='')}/steer"))
    assert len(places) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_conversations_with_no_id_spread_out_and_each_stays(router, protocol):
    ports = []
    for task in range(60):
        first = body(protocol, f"Task {task}", system="It is 9:00.")
        later = body(protocol, "", system="It is 9:01.")
        history = [
            *[{"role": "system", "content": "It is 9:01."}] * (protocol == "chat"),
            {"content": [{"type": "text", "text": f"Task {task}", "cache_control": {}}], "role": "user"},
            {"role": "assistant", "content": "Done."},
            {"role": "user", "content": "x" * (5_000_000 if task == 0 else 5)},
        ]
        later["input" if protocol == "responses" else "messages"] = history
        port, route = place(router, first)
        issued = new_id("resp", {"x-warmline-route": route})
        others = (
            later,
            {"previous_response_id": issued},
            {"conversation": f"conv{issued[4:]}", "prompt_cache_key": "shared"},
            {"conversation": {"id": f"conv{issued[4:]}"}},
            {"thread": {"previous_message_id": f"msg{issued[4:]}"}},
        )
        assert {place(router, made) for made in others} == {(port, route)}
        assert place(router, {}, f"/v1/warmline/conversations/conv{issued[4:]}/fork") == (port, route)
        assert place(router, {}, f"/v1/conversations/conv{issued[4:]}/items") == (port, route)
        ports.append(port)
    assert 20 <= ports.count(port) <= 40


def test_metrics_stay_inside_and_any_other_body_passes(router):
    assert [router.get(path).status_code for path in ("/metrics", "/%6detrics", "/v1/models")] == [
        404,
        404,
        200,
    ]
    assert (
        router.post(PATHS["chat"], content=b'{"messages": [\xff', headers={"x-session-id": "/"}).json()[2]
        == 15
    )


def ports_of(router, names):
    return [place(router, {}, **{"x-session-id": str(name)})[0] for name in names]


def test_what_names_no_conversation_is_a_new_one(router):
    assert len({place(router, {}, "/v1/conversations") for _ in range(8)}) == 8


@pytest.mark.slow
def test_a_new_replica_takes_the_new_conversations_and_no_old_one(tmp_path):
    port = free_port()
    with replica(weight=0) as old, routing([old.address, f"127.0.0.1:{port}"], tmp_path) as router:
        eventually(lambda: router.weights() == [0, None])
        assert set(ports_of(router, range(20))) == {old.server_port}  # though it is full
        with replica(port=port):
            eventually(lambda: router.weights() == [0, 100])
            assert set(ports_of(router, range(20))) == {old.server_port}
            assert set(ports_of(router, range(20, 70))) == {port}


@pytest.mark.slow
def test_most_go_where_most_room_is_and_they_stay_when_that_fills(tmp_path):
    with replica(10) as one, replica(90) as two, routing([one.address, two.address], tmp_path) as router:
        eventually(lambda: router.weights() == [10, 90])
        assert Counter(placed := ports_of(router, range(50)))[two.server_port] in range(43, 48)
        one.weight = two.weight = 0
        eventually(lambda: router.weights() == [0, 0])
        assert ports_of(router, range(50)) == placed and len(set(ports_of(router, range(50, 54)))) == 2


@pytest.mark.slow
def test_two_routers_agree_and_one_that_starts_again_learns_from_the_other(tmp_path_factory):
    addresses = {name: f"127.0.0.1:{free_port()}" for name in ("router-0", "router-1")}

    def started(own, other):
        names = {
            "HOSTNAME": own,
            "PEER": other,
            "PEER_BIND": addresses[own],
            "PEER_ADDRESS": addresses[other],
        }
        return routing([one.address, two.address], tmp_path_factory.mktemp(own), **names)

    with replica() as one, replica() as two, started("router-0", "router-1") as first:
        for names in (range(10), range(20)):
            with started("router-1", "router-0") as second:
                placed = ports_of(first, names)
                eventually(
                    lambda second=second, names=names: (
                        f"used:{len(names)}" in second.ask("show table replicas")
                    )
                )
                assert ports_of(second, reversed(names)) == placed[::-1]
