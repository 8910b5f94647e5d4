"""The inspector's page under real traffic: much of it, long, failed, and on a phone."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect
from support.browser import enter, region, screenshot
from support.grammars import closed
from support.http import PATHS, as_tenant, body, eventually, send
from support.reducing import TASK, source
from support.sdks import Step, request

pytestmark = pytest.mark.slow

ROOT, CROWD = "/v1/warmline", as_tenant("crowd")
TOOLS = [{"name": "read_file", "parameters": closed()}]


@pytest.fixture
def key():
    return "crowd"


def ask(client, name, made):
    return send(client, "chat", made | {"session_id": name}, **CROWD)


@pytest.fixture(scope="module", autouse=True)
def crowd(client):
    """The conversation "long" has 40 turns, with cuts and summaries. 1,000 others come after it."""
    steps = [Step(f"c{at}", "read_file", {"path": f"f{at}.py"}, source(at, 250)) for at in range(40)]
    for count in range(40):
        context = {"window": 3000, "refetchable": [], "max_steps": 0}
        ask(client, "long", request("chat", TASK, steps[:count], TOOLS, warmline={"context": context}))
    with ThreadPoolExecutor(16) as threads:
        list(
            threads.map(lambda at: ask(client, f"c{at}", body("chat", f"Task {at}.", tokens=1)), range(1000))
        )


def visit(page, address):
    expect(region(page, "Pool").or_(page.locator(".figures")).first).to_be_visible()
    page.evaluate("address => location.hash = address", address)


def rows(page, name):
    return region(page, name).locator("tbody tr")


def refreshed(page):
    for _ in range(2):
        with page.expect_response(re.compile("failures")):
            pass


def test_any_of_a_thousand_conversations_is_reached_by_page_search_or_order(page):
    listed = rows(page, "Conversations")
    expect(listed).to_have_count(50)
    screenshot(page, "overview")
    page.get_by_role("link", name="Next page").click()
    expect(region(page, "Conversations")).to_contain_text("51–100 of 1,00")
    assert page.evaluate("scrollY") == 0
    page.get_by_role("link", name="Most turns").click()
    expect(listed.first).to_contain_text("long")
    visit(page, "?page=21")
    expect(listed.last).to_contain_text("long")
    page.get_by_role("link", name="Most recomputed").click()
    expect(listed).to_have_count(50)
    expect(listed.first).to_contain_text("long")
    page.get_by_role("searchbox").press_sequentially("TASK c731", delay=50)
    expect(listed).to_have_count(1)
    expect(page.get_by_role("searchbox")).to_have_value("TASK c731")
    page.get_by_role("link", name="Warmline").click()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.get_by_role("searchbox").fill("c731")
    page.get_by_role("link", name="c731").click()
    expect(page.locator(".figures small").nth(1)).to_have_text("1 turn")


def test_a_long_conversation_shows_its_cuts_and_misses_and_keeps_the_place(page, client):
    turns = client.get(f"{ROOT}/conversations/long?brief", **CROWD).json()["turns"]
    visit(page, "conversation/long")
    expect(page.locator("svg line.cut")).to_have_count(cuts := sum(turn["cut"] for turn in turns))
    screenshot(page, "conversation")
    (link := page.get_by_role("link", name="Turn 38", exact=True)).focus()
    place = page.evaluate("scrollY")
    refreshed(page)
    expect(link).to_be_focused()
    link.press("Enter")
    page.get_by_role("link", name="Next turn").click()
    expect(page.get_by_role("navigation")).to_contain_text("Turn 39")
    page.get_by_role("button", name="Go to the end").click()
    assert page.locator(".window").evaluate("own => own.scrollTop") > 0
    page.go_back()
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == place > 0 and cuts > 1
    page.get_by_role("link", name="Only misses").click()
    expect(rows(page, "Turns")).to_have_count(sum(bool(turn["miss"]) for turn in turns))


def test_a_refresh_keeps_a_sideways_scroll(page):
    visit(page, "conversation/long")
    page.evaluate("document.styleSheets[0].insertRule('table { min-width: 3000px }')")
    region(page, "Turns").evaluate("own => own.scrollLeft = 400")
    refreshed(page)
    assert region(page, "Turns").evaluate("own => own.scrollLeft") == 400


def test_the_wait_for_a_summary_is_part_of_the_first_token(page, client):
    turns = client.get(f"{ROOT}/conversations/long?brief", **CROWD).json()["turns"]
    turn = max(turns, key=lambda turn: turn["wait"]["summary"])
    assert turn["first_token_s"] == pytest.approx(sum(turn["wait"].values()), abs=0.01)
    assert turn["wait"]["summary"] > turn["wait"]["prefill"] > 0
    visit(page, f"turn/{turn['id']}")
    expect(region(page, "What the client waited for")).to_contain_text(
        re.compile("summary .*queue .*prefill")
    )
    screenshot(page, "summary")


def test_a_hidden_step_is_marked_and_counts_in_the_wait(page, client):
    client.put(f"{ROOT}/workspaces/desk/files/notes.md", content="Use tabs.", **CROWD)
    own = {"workspace": "desk", "context": {"enabled": False, "max_steps": 1}}
    made = body("chat", "Look.", TOOLS, "required", tokens=300, parallel_tool_calls=False, warmline=own)
    hidden = (
        seed for seed in range(50) if "iterations" in ask(client, f"s{seed}", made | {"seed": seed}).report
    )
    visit(page, f"conversation/s{next(hidden)}")
    rows(page, "Turns").filter(has_text="hidden step").get_by_role("link").first.click()
    expect(page.locator("main")).to_contain_text("A hidden step: it called")
    page.get_by_role("link", name="Next turn").click()
    expect(region(page, "What the client waited for")).to_contain_text("hidden steps")
    # The call is marked as the model's own tokens if it spelled them in its own way.
    expect(page.locator("mark").filter(has_text='"store_').first).to_be_visible()
    expect(page.locator("mark[data-kind=server_step]").last).to_be_visible()
    screenshot(page, "hidden")


def test_a_reply_that_kept_its_own_tokens_is_marked(page, client):
    """A random model spells its call in other tokens than the tokenizer would."""
    made = body("chat", "Look.", TOOLS, "required", tokens=99, parallel_tool_calls=False, seed=0)
    made["session_id"] = "kept"
    message = client.post(PATHS["chat"], json=made, **CROWD).json()["choices"][0]["message"]
    made["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"},
    ]
    ask(client, "kept", made)
    visit(page, "conversation/kept")
    page.get_by_role("link", name="Turn 2").click()
    expect(page.locator("mark[data-kind=generated_tokens_kept]")).to_contain_text("read_file")
    screenshot(page, "kept")


def test_a_failed_request_and_a_remote_turn(page, client, relay):
    ask(client, "remote", body("chat", "Hello there.", model="hosted"))
    relay.scripted.append((500, ""))
    client.post(PATHS["chat"], json=body("chat", "Hi", model="hosted", session_id="remote"), **CROWD)
    rows(page, "Failed requests").filter(has_text="backend_failed").get_by_role("link").click()
    expect(rows(page, "Turns")).to_contain_text("on another backend")
    expect(region(page, "Failed requests")).to_contain_text("'plain' failed with status 500")
    screenshot(page, "failed")
    page.get_by_role("link", name="Turn 1").click()
    expect(region(page, "Window")).to_contain_text("Another backend made this turn's prompt.")


def test_a_conversations_failures_come_first_and_all_can_be_found(page, client):
    ask(client, "failing", body("chat", "Fine."))
    for number in range(60):
        made = body("chat", "Hi", session_id="failing") | ({"tool_choice": 7} if number else {"messages": 7})
        assert client.post(PATHS["chat"], json=made, **CROWD).status_code == 400
    row = rows(page, "Conversations").filter(has_text="failing")
    expect(row.locator(".warning")).to_have_text("60")
    row.get_by_role("link").click()
    expect(page.locator("main > section").first).to_contain_text("1–50 of 60")
    page.get_by_role("searchbox").fill("messages")
    expect(rows(page, "Failed requests")).to_have_count(1)
    before = client.get(f"{ROOT}/overview", **CROWD).json()["failed"]
    client.delete(f"{ROOT}/conversations/failing", **CROWD)
    assert client.get(f"{ROOT}/overview", **CROWD).json()["failed"] == before - 60


def test_a_failure_with_no_name_is_listed_under_the_conversation_that_it_continues(client):
    first = client.post(PATHS["chat"], json=(made := body("chat", "Nameless.")), **CROWD).json()
    made["messages"] += [first["choices"][0]["message"], {"role": "user", "content": "More."}]
    assert client.post(PATHS["chat"], json=made | {"tool_choice": "required"}, **CROWD).status_code == 400
    assert (
        client.get(f"{ROOT}/failures", **CROWD).json()["failures"][0]["conversation"]
        == first["warmline"]["conversation"]
    )


def test_a_miss_that_the_client_gave_up_on_is_shown_at_its_true_cost(page, client):
    def history(first):
        said = [("user", first), ("assistant", "Yes."), ("user", " edit" * 18_000)]
        return body("chat", "", tokens=1) | {
            "messages": [{"role": role, "content": text} for role, text in said]
        }

    ask(client, "impatient", history("Read this."))
    edited = history("Forget that, please.") | {"session_id": "impatient", "warmline": {"prefix": "stable"}}
    with pytest.raises(httpx.TimeoutException):  # long after its prompt is computed
        client.post(
            PATHS["chat"], json=edited | {"max_tokens": 20_000, "ignore_eos": True}, timeout=4, **CROWD
        )
    eventually(lambda: client.get(f"{ROOT}/failures?conversation=impatient", **CROWD).json()["total"])
    again = ask(client, "impatient", edited)
    assert again.cached > 2000 and again.report["miss"]["tokens"] > 17_900
    turn = client.get(f"{ROOT}/conversations/impatient?brief", **CROWD).json()["turns"][-1]
    assert turn["tokens"]["recomputed"] > 17_900 and turn["gained_tokens"] == 0
    visit(page, "conversation/impatient")
    expect(region(page, "Failed requests")).to_contain_text(
        re.compile(r"Time: model \d.*1\d,\d+ tokens to compute")
    )
    screenshot(page, "impatient")


def test_what_a_turn_adds_is_new_even_if_it_is_cut(client):
    turns = client.get(f"{ROOT}/conversations/long?brief", **CROWD).json()["turns"]
    assert min(turn["tokens"]["new"] for turn in turns if turn["cut"]) > 250


@pytest.mark.parametrize("width", [701, 850, 1001])
def test_the_list_is_readable_at_any_width(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    assert rows(page, "Conversations").first.locator("td").nth(1).bounding_box()["width"] > 120


def test_an_address_that_is_no_text_names_no_conversation(page):
    visit(page, "conversation/%E0")
    expect(page.get_by_role("alert")).to_contain_text("no conversation")


def test_nothing_is_off_a_phones_screen(page, client):
    turn = client.get(f"{ROOT}/conversations/long?brief", **CROWD).json()["turns"][9]["id"]
    page.set_viewport_size({"width": 360, "height": 740})
    beyond = "all => all.filter(one => one.getBoundingClientRect().right > 361).map(one => one.outerHTML)"
    views = {"?q=c99": "Conversations", "conversation/long?only=misses": "Turns", f"turn/{turn}": "Window"}
    for address, name in views.items():
        visit(page, address)
        refreshed(page) if name == "Conversations" else expect(region(page, name)).to_be_visible()
        assert page.locator("header *, main :is(section, td, dd, a, pre)").evaluate_all(beyond) == []
        screenshot(page, f"phone-{name}")


def test_an_id_of_dots_opens_and_a_deleted_conversation_leaves_no_figures(page, client):
    ask(client, "..", body("chat", "Dots."))
    page.get_by_role("link", name="..", exact=True).click()
    expect(page.get_by_role("heading", name="Dots.")).to_be_visible()
    assert client.delete(f"{ROOT}/conversations/?id=..", **CROWD).is_success
    expect(page.get_by_role("alert")).to_contain_text("no conversation '..'")
    expect(page.locator("main")).to_be_empty()


@pytest.mark.parametrize("key", ["“idle”"])
def test_a_key_in_curly_quotes_is_asked_for_again_and_an_empty_server_says_how_to_begin(page, client):
    expect(page.get_by_role("alert")).to_contain_text("curly quote")
    enter(page, "idle")
    page.goto(str(client.base_url.join("/inspector/index.html")))
    expect(region(page, "Conversations")).to_contain_text(
        f"curl {client.base_url.join('/v1/chat/completions')}"
    )
    screenshot(page, "empty")


@pytest.mark.parametrize("key", ["operator"])
def test_an_operator_goes_from_the_tenants_to_a_turn_without_its_text(page):
    region(page, "Tenants").get_by_role("link", name="crowd").click()
    page.get_by_role("searchbox").fill("long")
    expect(rows(page, "Conversations")).to_have_count(1)
    screenshot(page, "operator")
    page.get_by_role("link", name="long").click()
    page.get_by_role("link", name="Turn 2", exact=True).click()
    expect(region(page, "Window")).to_contain_text("not for this key")
