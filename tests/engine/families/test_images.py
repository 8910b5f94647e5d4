"""Images in planned prompts, on a model that really sees."""

import pytest
from support.grammars import closed
from support.http import body, kept, send
from support.pictures import part, picture, words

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


class TestSeeing:
    @pytest.fixture(scope="class")
    def client(self, start):
        processing = '{"do_image_splitting": false}'
        flags = "--kv-cache-memory-bytes 500000000 --max-model-len 4096 --mm-processor-kwargs"
        with start(
            "HuggingFaceTB/SmolVLM-256M-Instruct", "--prefix", "stable", *flags.split(), processing
        ) as client:
            yield client

    def test_it_sees_the_newest_image_under_a_ticking_clock_and_prefills_no_earlier_one(self, client):
        history, before, session = [], 0, {"x-session-id": "reading"}

        def sign(word):
            return part(picture("white", (512, 512), word))

        def ask(minute):
            messages = [{"role": "system", "content": f"It is 10:0{minute}."}, *history]
            return send(
                client, "chat", {"messages": messages, "max_tokens": 12, "temperature": 0}, headers=session
            )

        for minute, word in enumerate(("HOUSE", "TIGER", "APPLE", "RIVER")):
            history.append(
                {"role": "user", "content": [sign(word), words("Read the word in the last image.")]}
            )
            reply = ask(minute)
            assert word in reply.text.upper() and reply.cached >= kept(before)
            history.append({"role": "assistant", "content": reply.text})
            before = reply.prompt
        del history[-1]
        history[-1]["content"][0] = sign("LEMON")
        assert "LEMON" in ask(3).text.upper()
