"""Images in planned prompts: on a hybrid model with random weights."""

import base64

import pytest
from support.files import serving
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, body, eventually, forget_all, gauge, send, window_of
from support.pictures import part, picture, words

from .conftest import BLOCK

pytestmark = pytest.mark.slow

TOOLS = [{"name": name, "parameters": closed()} for name in ("look", "click")]
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


def looked(protocol, number, url):
    """A call, and a result with an image."""
    name, content = f"c{number}", [words("Screen:" + " word" * 300, protocol), part(url, protocol)]
    if protocol == "messages":
        call, result = (
            {"type": "tool_use", "id": name, "name": "look", "input": {}},
            {"type": "tool_result", "tool_use_id": name, "content": content},
        )
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    if protocol == "responses":
        call = {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": name, "output": content}]
    call = {"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": content},
    ]


def request(protocol, task, urls, minute=0, **more):
    history = [{"role": "user", "content": [words(task, protocol), part(picture("white"), protocol)]}]
    history += [one for number, url in enumerate(urls) for one in looked(protocol, number, url)]
    made = body(protocol, "", TOOLS, system=f"It is 10:0{minute}.", tokens=1, **OFF | more)
    if protocol == "chat":
        return made | {"messages": [made["messages"][0], *history]}
    return made | {"input" if protocol == "responses" else "messages": history}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_images_keep_their_cache_through_notes_and_masks(client, protocol):
    urls, before, session = (
        [picture(colour) for colour in ("red", "green", "blue")],
        0,
        {"x-session-id": protocol},
    )
    for minute in range(4):
        mask = {"tools": {"deny": ["click"] if minute % 2 else []}}
        made = request(protocol, protocol + " word" * 900, urls[:minute], minute, warmline=mask)
        reply = send(client, protocol, made, headers=session)
        assert reply.cached > before - 64 and (reply.cached or not minute)
        assert "served_plainly" not in str(reply.report) and reply.report["context"]["tokens"] == reply.prompt
        before = reply.prompt
    assert "10:03" in window_of(client, protocol)


def test_a_link_is_fetched_once_and_a_failure_is_named(client):
    with serving({"/a": base64.b64decode(picture("teal").partition(",")[2])}) as web:
        for plainly in ({}, {"return_prompt_text": True}):
            web.asked.clear()
            reply = send(client, "chat", request("chat", "Look.", [f"{web.url}/a"], **plainly))
            assert web.asked == ["/a"] and ("served_plainly" in str(reply.report)) == bool(plainly)
        refused = client.post(PATHS["chat"], json=request("chat", "Look.", [f"{web.url}/gone"]))
        assert refused.status_code == 400 and "answered 404" in refused.text
        reply = send(client, "chat", request("chat", "Look.", [f"{web.url}/gone", picture("red")]))
        assert "answered 404" in str(reply.report["changes"])
        # vLLM reads the links of its own routes, and it would follow this one.
        web.files["/away"], web.asked = f"http://localhost:{web.server_port}/a", []
        asked = {"messages": [{"role": "user", "content": [part(f"{web.url}/away", "chat")]}]}
        assert client.post("/tokenize", json=asked).status_code == 400 and web.asked == ["/away"]


def test_the_state_before_floating_text_is_kept(client):
    """It is long, so that the end of the prompt is blocks away."""
    forget_all(client)  # a chat's first turn has no lease, and their prompts would be prefilled in between
    for word in ("old", "new"):
        system = f"Be brief.\n<notes>\n{f'{word} ' * 3 * BLOCK}\n</notes>"
        made = body("chat", "Float" + " word" * 1500, system=system, tokens=1, **OFF)
        reply = send(client, "chat", made | {"warmline": {"volatile": ["(?s)<notes>.*</notes>"]}})
    assert reply.cached > 1500 - 32


def test_a_growing_conversation_has_vllms_own_tokens(client):
    made = request("chat", "Plain", [picture("red", (64, 300))], return_token_ids=True)
    made["messages"][0]["content"] = "Be brief."
    ours, stock = (
        client.post(PATHS["chat"], json=made | more).json() for more in ({}, {"return_prompt_text": True})
    )
    assert "served_plainly" in str(stock["warmline"]) and ours["warmline"]["changes"] == []
    assert ours["prompt_token_ids"] == stock["prompt_token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_is_served_after_a_request_with_it_was_refused(client, stream):
    made = request("chat", "Refused", [picture("teal", word=str(stream), size=(256, 400))], stream=stream)
    assert client.post(PATHS["chat"], json=made | {"temperature": -1}).status_code == 400
    response = client.post(PATHS["chat"], json=made)
    assert response.is_success and '"length"' in response.text and "error" not in response.text


def test_a_swapped_image_is_never_served_from_the_cache(client):
    """Even if the client gives both the same uuid."""
    replies = []
    for colour in ("red", "red", "blue"):
        made = request("chat", "Swap", [picture(colour), *[picture("white")] * 4])
        made["messages"][3]["content"][1]["uuid"] = "same"
        replies.append(send(client, "chat", made, headers={"x-session-id": "swap"}))
    assert replies[1].cached > 1500 > replies[2].cached
    assert replies[2].report["miss"]["cause"] == "messages_changed"


def test_a_damaged_image_is_a_400(client):
    refused = client.post(PATHS["chat"], json=request("chat", "Bad", ["data:image/png;base64,AAAA"]))
    assert refused.status_code == 400


def test_an_older_image_that_is_damaged_or_gone_becomes_a_placeholder(client):
    urls = ["data:image/png;base64,AAAA", f"{client.base_url}/gone.png", picture("red")]
    reply = send(client, "chat", request("chat", "Old", urls), headers={"x-session-id": "old"})
    assert (
        window_of(client, "old").count("[image left out") == 2 == str(reply.report).count("content_replaced")
    )


def test_a_loops_next_prompt_is_prefilled_while_the_user_thinks(client):
    made = request("chat", "Think", [picture("red")] * 6, chat_template_kwargs={})
    for message in made["messages"][2::2]:
        message["reasoning"] = "A thought."
    end = client.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"][0]
    made |= {"max_tokens": 4, "logit_bias": {str(end): 100}, "temperature": 0}
    session, ahead = {"x-session-id": "think"}, "warmline_prefilled_ahead_tokens_total"
    forget_all(client)  # or their prompts would be prefilled first
    before = gauge(client, ahead)
    reply = client.post(PATHS["chat"], json=made, headers=session).json()["choices"][0]["message"]
    eventually(lambda: gauge(client, ahead) > before + 1500)
    made["messages"] += [reply, {"role": "user", "content": "Thanks. And now?"}]
    following = send(client, "chat", made, headers=session)
    assert following.prompt - following.cached < 64
