"""Conversations and WebSockets, for clients that send only what is new."""

import json
import socket

import openai
import pytest
from support.grammars import closed
from support.http import PATHS, as_tenant, body, eventually, forget_all, gauge, kept, window_of
from support.sdks import STRICT
from support.sockets import create, opened, respond, until
from websockets.exceptions import ConnectionClosed, InvalidStatus

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "name": "ping", "parameters": closed()}]
LONG = " word" * 500


@pytest.fixture
def sdk(client):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", **STRICT)


def cached(response):
    return response["usage"]["input_tokens_details"]["cached_tokens"]


def test_the_sdk_makes_reads_changes_and_deletes_a_conversation(sdk, client):
    made = sdk.conversations.create(items=[{"role": "user", "content": "periwinkle"}], metadata={"a": "b"})
    assert sdk.conversations.retrieve(made.id) == made
    assert sdk.conversations.update(made.id, metadata={"c": "d"}).metadata == {"c": "d"}
    items = sdk.conversations.items
    added = items.create(made.id, items=[{"role": "user", "content": f"Item {at}"} for at in range(5)])
    assert client.post(
        PATHS["responses"], json={"conversation": {"id": made.id}, "max_output_tokens": 4}
    ).is_success
    listed = list(items.list(made.id, limit=2, order="asc"))
    assert listed[1:6] == added.data and [one.role for one in listed] == ["user"] * 6 + ["assistant"]
    assert items.retrieve(listed[0].id, conversation_id=made.id) == listed[0] and "periwinkle" in window_of(
        client, made.id
    )

    items.delete(listed[0].id, conversation_id=made.id)
    assert client.get(f"/v1/warmline/conversations/{made.id}").json()["window"] is None
    client.post(PATHS["responses"], json=body("responses", "More.", conversation=made.id)).raise_for_status()
    assert "periwinkle" not in (window := window_of(client, made.id)) and "Item 4" in window
    assert client.get(f"/v1/conversations/{made.id}/items", **as_tenant("two")).status_code == 404
    assert sdk.conversations.delete(made.id).deleted
    for path in (f"/v1/conversations/{made.id}", f"/v1/warmline/conversations/{made.id}"):
        assert client.get(path).status_code == 404


def test_what_would_break_a_conversation_is_refused_by_name(sdk, client):
    own = sdk.conversations.create().id
    for path, made, cause in [
        (f"/v1/conversations/{own}/items", {"items": [{"type": "function_call"}]}, "items[0].name"),
        (f"/v1/conversations/{own}", {"metadata": {"a": "x" * 513}}, "metadata"),
        (PATHS["responses"], {"conversation": own}, "no content"),
        (PATHS["responses"], {"conversation": own, "previous_response_id": "resp_1"}, "can't be used with"),
        (PATHS["responses"], {"conversation": "conv_1", "input": "Hi"}, "not found"),
    ]:
        refused = client.post(path, json=made)
        assert refused.is_client_error and cause in refused.json()["error"]["message"]
    assert not list(sdk.conversations.items.list(own))


@pytest.mark.parametrize("way", ["conversation", "socket"])
def test_both_prove_whose_a_turn_is_so_a_clock_costs_no_miss(sdk, client, way):
    """An old value stays in a prompt only with proof."""
    follows, responses = {"conversation": sdk.conversations.create().id} if way == "conversation" else {}, []
    with opened(client) as own:
        for minute in range(2):
            text = f"{way}{LONG}" if minute == 0 else "Go on."
            fields = {"instructions": f"Be {way}.\nIt is 9:0{minute}.", "store": False} | follows
            responses.append(respond(own, text, **fields))
            follows = follows or {"previous_response_id": responses[0]["id"]}
    assert cached(responses[1]) >= kept(responses[0]["usage"]["input_tokens"])
    assert "value_appended" in str(responses[1]["warmline"]["changes"])


def test_what_is_not_stored_goes_on_only_on_its_own_connection(client):
    with opened(client) as own, opened(client) as other:
        ready = respond(own, [], instructions=f"Warm{LONG}", tools=TOOLS, store=False, generate=False)
        assert ready["status"] == "completed" and ready["output"] == []
        follows = {"instructions": f"Warm{LONG}", "tools": TOOLS, "previous_response_id": ready["id"]}
        refused = respond(other, "Hi", **follows)
        assert (refused["type"], refused["error"]["code"]) == ("error", "previous_response_not_found")
        assert client.get(f"/v1/responses/{ready['id']}").status_code == 404
        stored = respond(own, "Hi", **follows)
        assert cached(stored) > 500 and not stored["warmline"]["changes"]
        assert respond(other, "More", previous_response_id=stored["id"])["usage"]


def test_a_lane_is_served_in_order_and_lanes_side_by_side(client):
    with opened(client) as own:
        create(own, "Long", tokens=300, ignore_eos=True, stream_id="a")
        create(own, "Second", stream_id="a")
        create(own, "Short", stream_id='b "é"')
        ends = [until(own) for _ in range(3)]
    assert [end["stream_id"] for end in ends] == ['b "é"', "a", "a"]
    assert ends[1]["response"]["usage"]["output_tokens"] == 300


def test_a_bad_event_gets_an_error_and_the_connection_goes_on(client):
    with opened(client) as own:
        for event, cause in [
            ("{", "JSON"),
            ("[]", "object"),
            ('{"type": "response.steer"}', "response.create"),
        ]:
            own.send(event)
            assert cause in (refused := until(own))["error"]["message"] and refused["status"] == 400
        refused = respond(own, "Hi", temperature=-1, stream_id="s")
        assert (refused["status"], refused["stream_id"]) == (400, "s") and respond(own, "Hi")["usage"]
        with pytest.raises(ConnectionClosed):
            own.send("x" * (65 << 20))
            until(own)


def test_a_handshake_needs_a_key_and_no_foreign_page(client, data):
    for key, headers, status in [
        ("wrong", {}, 401),
        ("operator", {}, 403),
        ("one", {"origin": "http://a.example"}, 403),
    ]:
        with pytest.raises(InvalidStatus) as refusal:
            opened(client, key, **headers)
        assert (
            refusal.value.response.status_code == status and json.loads(refusal.value.response.body)["error"]
        )
    opened(client, origin=str(client.base_url)).close()
    probe = json.loads((data / "reports" / "websocket-probe.jsonl").read_text())
    assert client.get(probe["path"], headers=probe["headers"]).status_code == 101


def test_each_event_is_its_own_tenants_and_a_withdrawn_key_ends_that(client):
    with opened(client, "sockets") as own:
        path = f"/v1/responses/{respond(own, 'Hi')['id']}"
        assert [client.get(path, **as_tenant(key)).status_code for key in ("sockets", "one")] == [200, 404]
        try:
            (client.keys / "sockets.keys").write_text("another")
            eventually(lambda: respond(own, "Hi").get("status") == 401)
        finally:
            (client.keys / "sockets.keys").write_text("sockets")
            eventually(lambda: client.get(path, **as_tenant("sockets")).is_success)


def test_a_connections_end_stops_its_reply_and_gives_its_room_back(client):
    forget_all(client)
    with opened(client) as own:
        respond(own, " room" * 8000, tools=TOOLS)
        room = gauge(client, "warmline_room")
        create(own, "Long", tokens=30_000, ignore_eos=True, stream_id="long")
        until(own, "response.output_text.delta")
    eventually(lambda: client.get("/v1/warmline/overview").json()["generating"] == 0)
    eventually(lambda: gauge(client, "warmline_room") > room + 0.15)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as router:
        router.sendall(b"room\n")
        assert 0 <= int(router.recv(99).removesuffix(b"%\n")) <= 100
