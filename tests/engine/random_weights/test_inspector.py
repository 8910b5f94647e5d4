"""The inspector's routes, and its page in headless Chromium."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

import pytest
from playwright.sync_api import expect
from support.browser import enter, region
from support.grammars import closed
from support.http import PATHS, as_tenant, body, eventually, gauge, send, written

pytestmark = pytest.mark.slow

ROOT = "/v1/warmline"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> &amp; 你好\r\n'
TOOLS = [{"name": name, "description": f"Use {name}.", "parameters": closed()} for name in ("read", "edit")]


@pytest.fixture(scope="module")
def traffic(client):
    """Three turns: a cold one, one with a new time, and one whose task has lost a line."""
    name, replies = f"<b>{token_hex(4)}</b>/#?%", []
    task = MARKUP + " word" * 200 + "\nNever delete a file.\n" + " other" * 300
    made = body("chat", task, TOOLS, "required", "", 200, prompt_cache_key=name)
    made |= {
        "parallel_tool_calls": False,
        "return_token_ids": True,
        "warmline": {"tools": {"machine": "read_first"}},
    }
    made["messages"].insert(0, {"role": "system"})
    for turn in range(3):
        made["messages"][0]["content"] = f"The time is 09:0{min(turn, 1)}:00."
        if turn == 2:
            made["messages"][1]["content"] = task.replace("Never delete a file.\n", "")
        replies.append(client.post(PATHS["chat"], json=made).raise_for_status().json())
        message = replies[-1]["choices"][0]["message"]
        made["messages"] += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
        ]
    known = client.get(f"{ROOT}/conversations/{quote(name, safe='')}").json()
    return name, replies, known


def test_each_turn_has_the_engines_counts_and_the_exact_window(client, traffic, tokenizer):
    _, replies, known = traffic
    for reply, turn in zip(replies, known["turns"], strict=True):
        tokens, usage = turn["tokens"], reply["usage"]
        assert tokens["cached"] == usage["prompt_tokens_details"]["cached_tokens"]
        assert tokens["cached"] + tokens["new"] + tokens["recomputed"] == usage["prompt_tokens"]
        assert turn["first_token_s"] > 0
        saved = client.get(f"{ROOT}/turns/{turn['id']}/window")
        assert saved.text == tokenizer.decode(reply["prompt_token_ids"])
    assert [turn["tokens"]["recomputed"] > 0 for turn in known["turns"]] == [False, False, True]
    assert [turn["mask"]["masked"] for turn in known["turns"]] == [["edit"], ["read"], ["read"]]


def test_the_overview_shows_totals_pool_causes_and_conversations(page, client, traffic):
    totals = client.get(f"{ROOT}/overview").json()
    expect(page.locator(".figures")).to_contain_text(f"{totals['hit_rate']:.1%}")
    expect(page.locator(".figures")).to_contain_text(f"{totals['gained_tokens']:,}")
    assert sum(totals["pool"].values()) == 40_960 and totals["pool"]["leased"] > 0
    expect(region(page, "Pool")).to_contain_text(f"leased {totals['pool']['leased']:,}")
    cause = region(page, "Causes of misses").get_by_role("row").filter(has_text="messages_changed")
    expect(cause).to_contain_text("Only append to the history")
    expect(page.get_by_role("row").filter(has_text=traffic[0])).to_contain_text(MARKUP[:40])


def test_a_conversation_shows_its_turns_composition_and_mask(page, traffic):
    page.get_by_role("link", name=traffic[0]).click()
    bars = region(page, "Turns").locator(".bar")
    expect(bars).to_have_count(3)
    expect(bars.last).to_have_attribute(
        "title", re.compile(f"{traffic[2]['turns'][2]['tokens']['recomputed']} recomputed")
    )
    assert bars.last.locator(".recomputed").bounding_box()["width"] > 20
    expect(region(page, "Composition").get_by_role("row").filter(has_text="Working memory")).to_contain_text(
        "30–40%below"
    )
    expect(region(page, "Usage and staleness").locator("circle")).to_have_count(6)
    expect(region(page, "Mask")).to_contain_text("read_first")
    expect(region(page, "Mask").locator(".masked")).to_have_text("read")


def test_a_turn_shows_its_window_as_text_with_changes_a_diff_and_a_download(page, traffic, tokenizer):
    name, replies, _ = traffic
    page.get_by_role("link", name=name).click()
    page.get_by_role("link", name="Turn 2").click()
    seen = tokenizer.decode(replies[1]["prompt_token_ids"])
    assert page.locator(".window").text_content() == seen and MARKUP in seen
    expect(page.locator("mark[data-kind=value_appended]")).to_contain_text("09:01:00")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes().decode() == seen

    page.go_back()
    page.get_by_role("link", name="Turn 3").click()
    expect(region(page, "Miss")).to_contain_text("messages[1].content")
    expect(region(page, "Miss").locator("del")).to_have_text("Never delete a file.")
    expect(region(page, "Miss").locator("ins")).to_have_count(0)


def test_a_wrong_key_is_asked_for_again_and_another_tenant_sees_nothing(page, traffic):
    page.get_by_role("link", name=traffic[0]).click()
    page.get_by_role("button", name="Forget the key").click()
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("key is missing or wrong")
    enter(page, "two")
    expect(page.get_by_role("alert")).to_contain_text("no conversation")
    page.get_by_role("link", name="Warmline").click()
    expect(region(page, "Pool")).to_be_visible()
    assert traffic[0] not in page.locator("main").text_content()


def test_a_request_that_finds_no_room_is_shown_waiting_to_its_tenant_alone(page, client):
    def waiting(key):
        return [
            run["conversation"] for run in client.get(f"{ROOT}/overview", **as_tenant(key)).json()["waiting"]
        ]

    long = body("chat", token_hex(4) + " word" * 21_000, tokens=18_000, ignore_eos=True, stream=True)
    with ThreadPoolExecutor(1) as thread:
        with client.stream("POST", PATHS["chat"], json=long) as running:
            chunks = written(running)
            next(chunks)
            held = body("chat", token_hex(4) + " word" * 21_000, prompt_cache_key="held")
            reply = thread.submit(send, client, "chat", held)
            expect(region(page, "Waiting")).to_contain_text("held")
            assert (waiting("one"), waiting("two")) == (["held"], [])
            assert client.get(f"{ROOT}/overview").json()["pool"]["running"] > 20_000
            assert client.delete(f"{ROOT}/conversations/held").status_code == 409
        assert reply.result().prompt > 21_000 and waiting("one") == []


def test_deleting_a_conversation_forgets_it_and_releases_its_leases(client):
    name = token_hex(4)
    made = body(
        "chat", name + " word" * 2000, TOOLS, prompt_cache_key=name, cache_control={"type": "ephemeral"}
    )
    send(client, "chat", made)
    route, before = f"{ROOT}/conversations/{name}", gauge(client, "warmline_leased_blocks")
    turn = client.get(route).json()["turns"][0]["id"]
    for path in (route, f"{ROOT}/turns/{turn}", f"{ROOT}/turns/{turn}/window"):
        assert client.get(path, **as_tenant("two")).status_code == 404
    assert client.delete(route, **as_tenant("two")).status_code == 404
    assert client.get(route).is_success and client.delete(route).json() == {"id": name, "deleted": True}
    eventually(lambda: gauge(client, "warmline_leased_blocks") <= before - 2000 // 32)
    gone = [client.get(route), client.delete(route), client.post(f"{route}/fork", json={"tasks": ["Go."]})]
    assert [response.status_code for response in gone] == [404] * 3


def test_the_dashboard_asks_only_for_series_that_exist(client, traffic):
    panels = json.loads((Path(__file__).parents[3] / "docs" / "grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    asked = set(re.findall(r"(?:warmline_|vllm:)\w+", queries))
    types = set(re.findall(r"# TYPE (\S+)", client.get("/metrics").text))
    assert {name.removesuffix("_bucket") for name in asked} <= types and len(asked) > 15
