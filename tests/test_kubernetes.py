"""The manifests against Kubernetes' schemas and each other, and the router's rules against stubs."""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePath
from urllib.parse import quote

import kubernetes_validate
import pytest
import yaml
from support.http import PATHS, PROTOCOLS, body
from support.router import FOLDER, routing

from warmline.server.api.common import new_id
from warmline.server.config import load_config

KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = {
    (one["kind"], one["metadata"]["name"]): one
    for file in KUSTOMIZATION["resources"]
    for one in yaml.safe_load_all((FOLDER / file).read_text())
}
PODS = [one["spec"]["template"] for one in OBJECTS.values() if "template" in one["spec"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTS, ids="/".join)
def test_an_object_meets_its_schema_and_has_no_unknown_field(name):
    assert kubernetes_validate.validate(OBJECTS[name], "1.33", strict=True)


def test_the_objects_fit_together():
    for one in OBJECTS.values():
        if selector := one["spec"].get("selector"):
            assert selector.get("matchLabels", selector) in [pod["metadata"]["labels"] for pod in PODS]
    maps = {one["name"]: one["files"] for one in KUSTOMIZATION["configMapGenerator"]}
    for volume in (volume for pod in PODS for volume in pod["spec"]["volumes"]):
        if "configMap" in volume:
            assert all((FOLDER / file).exists() for file in maps[volume["configMap"]["name"]])
        if claim := volume.get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in OBJECTS

    replicas, config = OBJECTS["StatefulSet", "warmline"]["spec"], load_config(FOLDER / "warmline.toml")
    pod = replicas["template"]["spec"]
    args, mounts = (
        pod["containers"][0]["args"],
        {one["mountPath"] for one in pod["containers"][0]["volumeMounts"]},
    )
    files = [
        args[args.index("--config") + 1],
        config.server.operator_keys_file,
        config.tenants["team"].keys_file,
    ]
    assert {str(PurePath(file).parent) for file in files} <= mounts and config.store.shared
    assert int(args[args.index("--shutdown-timeout") + 1]) + 10 < pod["terminationGracePeriodSeconds"]
    assert (FOLDER / "haproxy.cfg").read_text().count('"warmline-') == replicas["replicas"]


class Stub(BaseHTTPRequestHandler):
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


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    with ExitStack() as stack:
        stubs = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Stub)) for _ in range(2)]
        for stub in stubs:
            threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(stub.shutdown)
        urls = [f"127.0.0.1:{stub.server_port}" for stub in stubs]
        yield stack.enter_context(routing(urls, tmp_path_factory.mktemp("router")))


def place(router, made, path=PATHS["chat"], **headers):
    return tuple(router.post(path, json=made, headers=headers).raise_for_status().json()[:2])


@pytest.mark.parametrize("name", ["abc", "a b, c+d/agent"])
def test_an_id_leads_to_one_place_wherever_it_stands(router, name):
    headers = ("x-claude-code-session-id", "thread-id", "x-session-id", "session-id")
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
            {"thread": {"previous_message_id": f"msg{issued[4:]}"}},
        )
        assert {place(router, made) for made in others} == {(port, route)}
        assert place(router, {}, f"/v1/warmline/conversations/conv{issued[4:]}/fork") == (port, route)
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
