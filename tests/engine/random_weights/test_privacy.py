"""Two end users under one API key, through the routes."""

from secrets import token_hex

import pytest
from support.http import PATHS, PROTOCOLS, body, send, window_of

pytestmark = pytest.mark.slow

ROOT = "/v1/warmline/conversations"
HEADS = {"ann": "Card: 4111. Born: 1987-03-02.", "bob": "Card: 5500. Born: 1990-11-30."}


def fork(client, conversation, **fields):
    return client.post(f"{ROOT}/{conversation}/fork", json={"tasks": ["Go."], "max_tokens": 1} | fields)


def user_field(protocol, name):
    return {"messages": {"metadata": {"user_id": name}}, "chat": {"user": name}}.get(
        protocol, {"safety_identifier": name}
    )


@pytest.mark.parametrize("told_by", ["header", "user", "user under one header"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_user_has_a_prompt_and_a_fork_of_their_own(client, protocol, told_by):
    key, replies = token_hex(8), {}
    for number, (name, head) in enumerate(HEADS.items()):
        headers = {"header": {"x-session-id": key + name}, "user": {}}.get(told_by, {"x-session-id": key})
        fields = {} if told_by == "header" else user_field(protocol, name)
        system = head + "\nBe brief." * 50 * number  # so that a fork's size tells whose it is
        made = body(protocol, key, system=system, tokens=1, prompt_cache_key=key, **fields)
        replies[name] = send(client, protocol, made, headers=headers)
    ann, bob = (window_of(client, reply.report["conversation"]) for reply in replies.values())
    assert HEADS["ann"] in ann and HEADS["bob"] in bob and "4111" not in bob and "1987" not in bob
    for name, reply in replies.items():
        fields = {} if told_by == "header" else user_field(protocol, name)
        (result,) = fork(client, reply.report["conversation"], **fields).json()["results"]
        assert 0 < result["usage"]["prompt_tokens"] - reply.prompt < 50


def test_a_key_that_two_conversations_have_used_names_neither(client):
    key = token_hex(8)
    for head, status in zip(HEADS.values(), (200, 409), strict=True):
        send(client, "chat", body("chat", "Hi", system=head, prompt_cache_key=key))
        assert fork(client, key).status_code == status
    assert "4111" not in window_of(client, key)
    steered = client.post(f"{ROOT}/{key}/steer", json={"message": "Hi"})
    assert "x-session-id" in steered.json()["error"]["message"]


@pytest.mark.parametrize("way", ["previous_response_id", "item"])
def test_a_responses_id_is_proof(client, way):
    question = {"role": "user", "content": token_hex(8) + " word" * 200}
    first = client.post(PATHS["responses"], json=body("responses", [question], system="It is 10:00.")).json()
    more = [{"role": "user", "content": "More."}]
    fields = {"input": [question, *first["output"], *more]} if way == "item" else {way: first["id"]}
    reply = send(client, "responses", body("responses", more, system="It is 10:01.") | fields)
    assert (
        reply.cached >= 192 and {"kind": "value_appended", "where": "instructions"} in reply.report["changes"]
    )


def test_deleting_a_conversation_deletes_its_responses(client):
    made = body("responses", "Hi")
    gone, other = (client.post(PATHS["responses"], json=made).json() for _ in range(2))
    assert client.delete(f"{ROOT}/{gone['warmline']['conversation']}").is_success
    assert [client.get(f"/v1/responses/{one['id']}").status_code for one in (gone, other)] == [404, 200]
    referring = made | {"input": [{"type": "item_reference", "id": gone["output"][0]["id"]}]}
    assert client.post(PATHS["responses"], json=referring).status_code == 404
