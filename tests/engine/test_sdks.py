"""The official SDKs run a tool loop against a model that really calls tools, while the clock ticks."""

import asyncio
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import anthropic
import openai
import pytest
from playwright.sync_api import expect
from support.agent import Server
from support.browser import region
from support.http import PATHS, body, gauge, kept, send, steered
from support.models import GRANITE
from support.relay import relaying
from support.sdks import Sdks, Step, request, sdk_response

from warmline.server.measuring import cases
from warmline.server.measuring.trial import Trial
from warmline.server.measuring.verdicts import judged
from warmline.server.planner.rewrites import Rewrite, Rewrites
from warmline.server.turn import Call, Message

pytestmark = pytest.mark.slow

STABLE = {"warmline": {"prefix": "stable"}}
TASK = "Look up the user with the email ana@example.com, then get the balance of that user id."
TOOLS = [
    {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
    }
    for name, description, key in [
        ("find_user", "Find a user's id from an email address.", "email"),
        ("get_balance", "Get the account balance of a user id.", "user_id"),
    ]
]
RESULTS = {"find_user": '{"user_id": "u_73"}', "get_balance": '{"balance": 125}'}
CALLS = [("find_user", {"email": "ana@example.com"}), ("get_balance", {"user_id": "u_73"})]


@pytest.fixture(scope="module")
def relay():
    with relaying() as relay:
        yield relay


@pytest.fixture(scope="module")
def client(start, relay, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "warmline.toml"
    config.write_text(
        f'routes.summaries = "b"\nbackends.b = {{ url = "{relay.url}/v1", model = "{GRANITE}" }}'
    )
    with start("--config", str(config), "--speculate", "on") as client:
        relay.target = str(client.base_url)
        yield client


@pytest.fixture(scope="module")
def url(client):
    return str(client.base_url)


def instructions(step):
    return f"You are a bank's assistant. Call one tool at a time.\nCurrent time: 10:0{step}"


def chat(url, stream):
    sdk, messages = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "messages": [{"role": "system", "content": instructions(step)}, *messages],
            "tools": [{"type": "function", "function": tool} for tool in TOOLS],
            "temperature": 0,
            "parallel_tool_calls": False,
            "extra_body": STABLE,
        }
        if stream:
            with sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = sdk.chat.completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls or ()
        ]
        yield message.content, calls, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        messages += [
            message,
            *({"role": "tool", "tool_call_id": id, "content": RESULTS[name]} for id, name, _ in calls),
        ]


def responses(url, stream):
    sdk, items = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "instructions": instructions(step),
            "input": items,
            "tools": [{"type": "function"} | tool for tool in TOOLS],
            "temperature": 0,
            "parallel_tool_calls": False,
            "extra_body": STABLE,
        }
        if stream:
            with sdk.responses.stream(**request) as events:
                reply = events.get_final_response()
        else:
            reply = sdk.responses.create(**request)
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in reply.output
            if item.type == "function_call"
        ]
        yield (
            reply.output_text,
            calls,
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )
        items += reply.output
        items += [
            {"type": "function_call_output", "call_id": id, "output": RESULTS[name]} for id, name, _ in calls
        ]


def messages(url, stream):
    sdk, history = anthropic.Anthropic(base_url=url, api_key="-"), [{"role": "user", "content": TASK}]
    for step in range(4):
        request = {
            "model": sdk.models.list().data[0].id,
            "system": instructions(step),
            "messages": history,
            "tools": [
                {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
                for t in TOOLS
            ],
            "max_tokens": 200,
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
            "extra_body": {"temperature": 0} | STABLE,
        }
        if stream:
            with sdk.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = sdk.messages.create(**request)
        calls, usage = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"], reply.usage
        prompt = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        yield (
            "".join(b.text for b in reply.content if b.type == "text"),
            calls,
            prompt,
            usage.cache_read_input_tokens,
        )
        results = [
            {"type": "tool_result", "tool_use_id": id, "content": RESULTS[name]} for id, name, _ in calls
        ]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def stateful(url, stream):
    """By `conversation`, or over a WebSocket. Each turn sends only what is new."""
    sdk, new = openai.OpenAI(base_url=f"{url}/v1", api_key="-"), TASK
    follows = {"store": False} if stream else {"conversation": sdk.conversations.create().id}
    with sdk.responses.connect() as connection:
        for step in range(4):
            request = {"instructions": instructions(step), "input": new, "temperature": 0} | follows
            request |= {
                "tools": [{"type": "function"} | tool for tool in TOOLS],
                "parallel_tool_calls": False,
            }
            reply = sdk_response(sdk, connection if stream else None, request, STABLE)
            calls = [one for one in reply.output if one.type == "function_call"]
            made = [(one.call_id, one.name, json.loads(one.arguments)) for one in calls]
            yield (
                reply.output_text,
                made,
                reply.usage.input_tokens,
                reply.usage.input_tokens_details.cached_tokens,
            )
            new = [
                {"type": "function_call_output", "call_id": one.call_id, "output": RESULTS[one.name]}
                for one in calls
            ]
            follows |= {"previous_response_id": reply.id} if stream else {}


def together(check, *choices):
    """With each combination, all at once: a CPU decodes for several requests in the time of one."""
    with ThreadPoolExecutor(8) as threads:
        for running in [threads.submit(check, *chosen) for chosen in product(*choices)]:
            running.result()


def test_a_tool_loop_finishes_with_its_history_cached(url):
    together(partial(check_loop, url), [chat, responses, messages, stateful], [False, True])


def check_loop(url, loop, stream):
    made, before, answer = [], 0, ""
    for text, calls, prompt, cached in loop(url, stream):
        assert cached >= kept(before) - 96  # the clock may float behind the last result
        made, before = made + [call[1:] for call in calls], prompt
        if not calls:
            answer = text
            break
    assert made == CALLS and "125" in answer


def test_the_model_reads_back_what_was_offloaded_and_the_client_sees_only_its_answer(client):
    notes = [f"note {number}: nothing to report" for number in range(40)]
    notes[20] = "The access code is 48213."
    steps = [Step("one", "find_user", {"email": "ana@example.com"}, "\n".join(notes))]
    context = {"warmline": {"context": {"result_tokens": 100}}, "temperature": 0}
    made = request("chat", "Look up the user ana@example.com.", steps, TOOLS[:1], tokens=120, **context)
    made["messages"].append({"role": "user", "content": "Search the hidden text for the access code."})
    reply = Sdks(client, GRANITE).send("chat", made, stream=True)
    assert "48213" in reply.text and not reply.calls and len(reply.report["iterations"]) > 1


def test_the_documented_review_runs(client, url, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs" / "example.md").read_text(), {}
    monkeypatch.setenv("WARMLINE_URL", url)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    first, second, result = (names[name]["usage"] for name in ("first", "second", "result"))
    assert "HIGH" in names["first"]["choices"][0]["message"]["content"] and names["findings"].strip()
    assert names["result"]["output"]["function_name"]
    for before, after in [(first, names["second"]["warmline"]), (second, names["result"])]:
        runs = after.get("iterations") or [{"cached": result["prompt_tokens_details"]["cached_tokens"]}]
        assert runs[0]["cached"] >= kept(before["prompt_tokens"])


def test_the_model_reads_a_skill_and_adds_to_its_memory(client):
    files, sdks = "/v1/warmline/workspaces/desk/files", Sdks(client, GRANITE)
    skill = "---\ndescription: How to open the office door.\n---\nType the code 7391 on the keypad.\n"
    client.put(f"{files}/skills/door/SKILL.md", content=skill)
    fields = {"tokens": 120, "temperature": 0, "warmline": {"workspace": "desk"}}
    first = sdks.send(
        "chat",
        request("chat", "Read your skill on how to open the door, and tell me the code.", [], [], **fields),
    )
    assert "7391" in first.text
    second = sdks.send(
        "chat", request("chat", "Add this fact to your memory: my name is Ana.", [], [], **fields)
    )
    assert "Ana" in client.get(f"{files}/MEMORY.md").text
    assert second.report["iterations"][0]["cached"] >= first.report["iterations"][0]["prompt"] - 64


def test_the_model_follows_a_steer(client):
    sdks = Sdks(client, GRANITE).under("story")
    made = request("chat", "Write a long story about the sea.", [], [], tokens=400, temperature=0)
    message = "Stop. Instead, answer in one word: what is the capital of France?"
    reply = steered(client, "story", message, lambda: sdks.send("chat", made, stream=True))
    assert "Paris" in reply.text.rpartition("\n\n")[2] and "steered" in reply.kinds


@pytest.fixture(scope="module")
def summarised(client):
    steps = [Step(f"c{n}", "find_user", {}, "ok", f"I looked at shelf {n}. " * 25) for n in range(8)]
    made = request("chat", "Find Ana.", steps, [], warmline={"context": {"window": 1700}})
    return Sdks(client, GRANITE).send("chat", made)


def test_a_summary_is_written_by_the_backend_that_the_config_names(summarised, relay):
    kinds = summarised.kinds
    assert "history_summarised" in kinds and "routed" not in kinds and summarised.prompt < 1200
    assert [body["response_format"]["json_schema"]["name"] for body in relay.requests] == ["summary"]


def test_a_copy_takes_several_tokens_a_step_and_is_counted_exactly(client):
    text = "The quick brown fox jumps over the lazy dog near the old stone bridge at dawn, and rests."
    made = request("chat", f"Repeat this sentence exactly: {text}", [], [], tokens=60, temperature=0)
    reply = client.post(PATHS["chat"], json=made | {"return_token_ids": True}).json()
    (choice,) = reply["choices"]
    assert (
        text in choice["message"]["content"]
        and len(choice["token_ids"]) == reply["usage"]["completion_tokens"]
    )
    (turn,) = client.get(f"/v1/warmline/conversations/{reply['warmline']['conversation']}").json()["turns"]
    assert turn["tokens_a_step"] > 2
    cut = client.post(PATHS["chat"], json=made | {"max_tokens": 9}).json()
    assert cut["usage"]["completion_tokens"] == 9 and choice["message"]["content"].startswith(
        cut["choices"][0]["message"]["content"]
    )


def balance_tool(asked):
    def get_balance(user_id: str) -> str:
        """Get the account balance of a user id."""
        asked.append(user_id)
        return RESULTS["get_balance"]

    return get_balance


def test_anthropics_tool_runner_finishes_a_loop(url):
    together(partial(check_runner, url), [False, True])


def check_runner(url, stream):
    """Its second request has only a thread and the result."""
    asked = []
    runner = anthropic.Anthropic(base_url=url, api_key="-").beta.messages.tool_runner(
        model=GRANITE,
        max_tokens=80,
        system="You are a bank's assistant.",
        messages=[{"role": "user", "content": "What is the balance of the user id u_73?"}],
        tools=[anthropic.beta_tool(balance_tool(asked))],
        extra_body={"temperature": 0},
        stream=stream,
    )
    last = runner.until_done()
    assert asked == ["u_73"] and "125" in last.content[0].text and last.usage.cache_read_input_tokens > 100


def test_openais_agents_sdk_finishes_a_loop(url):
    together(partial(check_agent, url), ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"], [False, True])


def check_agent(url, kind, stream):
    import agents

    async def run(asked):
        agent = agents.Agent(
            "bank",
            instructions="You are a bank's assistant.",
            model=getattr(agents, kind)(GRANITE, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-")),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=80),
            tools=[agents.function_tool(balance_tool(asked))],
        )
        task = "What is the balance of the user id u_73?"
        if not stream:
            return (await agents.Runner.run(agent, task)).final_output
        result = agents.Runner.run_streamed(agent, task)
        assert len([event async for event in result.stream_events()]) > 10
        return result.final_output

    agents.set_tracing_disabled(True)
    assert "125" in asyncio.run(run(asked := [])) and asked == ["u_73"]


def test_an_agent_goes_on_in_the_folder_that_its_call_moved_it_to(url):
    """At the defaults, on a server that has seen this agent and on one that hasn't."""
    import agents

    async def run():
        state = {"folder": "/srv/alpha", "minute": 0, "listed": []}

        def change_folder(path: str) -> str:
            """Change the current folder."""
            state["folder"] = path
            return "Done."

        def list_files(path: str) -> str:
            """List the files in a folder."""
            state["listed"].append(path)
            return "a.txt"

        def instructions(context, agent):
            state["minute"] += 1
            return f"You manage files.\nTime: 10:{10 + state['minute']}\nCurrent folder: {state['folder']}"

        agent = agents.Agent(
            "files",
            instructions=instructions,
            model=agents.OpenAIChatCompletionsModel(
                GRANITE, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-")
            ),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=60, parallel_tool_calls=False),
            tools=[*map(agents.function_tool, (change_folder, list_files))],
        )
        first = await agents.Runner.run(agent, "Change the folder to /srv/beta.")
        asked = {"role": "user", "content": "List the files in the current folder."}
        await agents.Runner.run(agent, [*first.to_input_list(), asked])
        return state["listed"]

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()) == asyncio.run(run()) == ["/srv/beta"]


def test_the_measuring_refuses_a_note_before_the_call_and_accepts_no_change(client, monkeypatch):
    """The cases are answered through vLLM's completions route, whose text has the call in it."""
    monkeypatch.setattr(cases, "SIZE", 8)  # one for each kind of value
    planner = Server(notes="before_call").planner

    async def answer(plans):
        asked = {"prompt": [plan.tokens.tolist() for plan in plans], "temperature": 0, "max_tokens": 32}
        choices = (
            client.post("/v1/completions", json=asked | {"model": GRANITE}).json()["choices"] if plans else []
        )
        found = (re.search(r'"name": "(\w+)", "arguments": (.*)', one["text"]) for one in choices)
        return [Message("assistant", calls=(Call("", one[1], {"": one[2]}),) if one else ()) for one in found]

    trial, group = Trial(planner, answer), {"passes the value on": cases.passes}
    noted, same = (
        judged(asyncio.run(trial.scores(group, Rewrites(frozenset([rewrite])))))
        for rewrite in (Rewrite.LOOP_NOTE, Rewrite.TOOL_MASKED)  # no tool leaves in these cases
    )
    assert not noted.on and noted.reason.startswith("passes the value on")
    assert same.on and same.right_with == same.right_without == noted.right_without


@pytest.fixture
def key():
    return ""


# From here on the browser has an event loop running, so no test can use `asyncio.run`.
def latest_turn(page, conversation):
    page.get_by_role("searchbox").fill(conversation)
    region(page, "Conversations").locator("tbody tr", has_text=conversation).get_by_role("link").first.click()
    region(page, "Turns").get_by_role("link", name=re.compile("^Turn")).last.click()
    return region(page, "Window")


def test_the_inspector_shows_the_models_own_call_in_the_next_window(client, page):
    made = request("chat", TASK, [], TOOLS, tokens=60, temperature=0, parallel_tool_calls=False)
    message = client.post(PATHS["chat"], json=made).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULTS["find_user"]}
    reply = send(client, "chat", made | {"messages": [*made["messages"], message, result], "max_tokens": 1})
    window = latest_turn(page, reply.report["conversation"])
    expect(window).to_contain_text(re.compile(r'<tool_call>\s*{"name": "find_user".*ana@example.*u_73', re.S))
    expect(page.get_by_role("link", name="Previous turn")).to_be_visible()
    expect(region(page, "Miss")).to_have_count(0)


def test_the_inspector_marks_the_models_summary_and_the_wait_for_it(summarised, page):
    window = latest_turn(page, summarised.report["conversation"])
    expect(window.locator("mark[data-kind=history_summarised]")).to_contain_text("<summary>")
    expect(region(page, "What the client waited for")).to_contain_text("summary")


@pytest.mark.skipif(not os.environ.get("MEASURE"), reason="a real verdict takes minutes; set MEASURE=1")
def test_floating_costs_this_model_answers_so_a_clock_floats_only_if_it_is_declared(client):
    """That is the first verdict. The requests meanwhile are all that is counted."""
    prompts, tokens = gauge(client, "vllm:prompt_tokens_total"), 0
    while "chat_floating" not in (
        verdicts := client.get("/v1/warmline/overview").json()["rewrites"]["verdicts"]
    ):
        tokens += send(client, "chat", body("chat", "Hi", tokens=1)).prompt
        time.sleep(60)
    floating = verdicts["chat_floating"]
    assert not floating["on"] and floating["right_with"] < floating["right_without"], verdicts
    assert gauge(client, "vllm:prompt_tokens_total") == prompts + tokens

    def chat(**more):
        history = [{"role": "user", "content": "Read this list. " + "apple, pear, plum, " * 80}]
        for minute in range(4):
            system = {"role": "system", "content": f"Be brief.\nCurrent time: 10:2{minute}"}
            made = {"messages": [system, *history], "max_tokens": 24, "temperature": 0}
            yield (reply := send(client, "chat", made | more))
            history += [
                {"role": "assistant", "content": reply.text},
                {"role": "user", "content": "What time is it?"},
            ]

    plain = [*chat()]
    assert all(one.cached <= 32 for one in plain) and "10:23" in plain[-1].text
    first, *later = chat(warmline={"volatile": ["^Current time:"]})
    assert all(one.cached >= kept(first.prompt) - 32 for one in later[1:])
