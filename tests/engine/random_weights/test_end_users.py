"""Two end users of one key, who give their conversations one name."""

from concurrent.futures import ThreadPoolExecutor
from secrets import token_hex

import pytest
from support.http import PATHS, body, eventually, send, window_of

from warmline.server.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def name():
    return token_hex(6)


def test_a_fork_and_a_delete_reach_only_that_users_conversation(client, name):
    route, sizes = f"/v1/warmline/conversations/{name}", {"alice": 900, "bob": 100}

    def fork(**fields):
        return client.post(f"{route}/fork", json={"tasks": ["Count."], "max_tokens": 1} | fields)

    for user, size in sizes.items():
        send(
            client, "responses", body("responses", " word" * size, user=user), headers={"x-session-id": name}
        )
        assert fork().status_code == (200 if user == "alice" else 409)
    for user, size in sizes.items():
        assert size < fork(user=user).json()["results"][0]["usage"]["prompt_tokens"] < size + 100
    assert (fork(user="carol").status_code, client.delete(route).status_code) == (404, 409)
    assert client.delete(route, params={"user": "bob"}).is_success
    assert (fork(user="bob").status_code, fork(user="alice").status_code) == (404, 200)


def test_steering_reaches_only_that_users_reply(client, name):
    def steer(**fields):
        return client.post(f"/v1/warmline/conversations/{name}/steer", json={"message": "Stop."} | fields)

    send(client, "chat", body("chat", "Hi", user="bob"), headers={"x-session-id": name})
    made = body("chat", "Go.", user="alice", tokens=600, ignore_eos=True)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(send, client, "chat", made, headers={"x-session-id": name})
        eventually(lambda: client.get("/v1/warmline/overview").json()["generating"])
        assert [steer().status_code, steer(user="bob").status_code, steer(user="alice").status_code] == [
            409,
            409,
            200,
        ]
    assert "steered" in str(reply.result().report["changes"])


def test_a_users_files_are_in_that_users_prompt_alone(client, name, tmp_path):
    file = f"/v1/warmline/workspaces/{name}/files/MEMORY.md"
    client.put(file, content="Use tabs.")
    client.put(file, content="In Oslo.", params={"user": "alice"})
    for user in ("alice", "bob", None):
        reply = send(client, "chat", body("chat", "Hi", user=user, tokens=1, warmline={"workspace": name}))
        window = window_of(client, reply.report["conversation"])
        assert "Use tabs." in window and ("In Oslo." in window) == (user == "alice")
    main(f"workspace pull {name} {tmp_path} --user alice --url {client.base_url} --api-key one".split())
    assert (tmp_path / "MEMORY.md").read_text() == "In Oslo."
    assert client.get(f"/v1/warmline/workspaces/{name}/earlier").json() == {"earlier": []}


def test_a_deleted_response_is_gone_from_the_inspector_and_from_forks(client, name):
    first = client.post(PATHS["responses"], json=body("responses", "Hello.")).json()
    second = client.post(
        PATHS["responses"], json=body("responses", name, previous_response_id=first["id"])
    ).json()
    route = f"/v1/warmline/conversations/{second['warmline']['conversation']}"

    def shown():
        turns = client.get(route).json()["turns"]
        paths = [
            route,
            *(f"/v1/warmline/turns/{turn['id']}{end}" for turn in turns for end in ("", "/window")),
        ]
        return "".join(client.get(path).text for path in paths)

    assert name in shown() and client.delete(f"/v1/responses/{second['id']}").is_success
    assert name not in shown() and "Hello." in shown()
    assert client.post(f"{route}/fork", json={"tasks": ["Repeat it."]}).status_code == 404
    assert client.delete(f"/v1/responses/{first['id']}").is_success and "Hello." not in shown()
