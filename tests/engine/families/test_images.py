"""Images in planned prompts, on a model that really sees."""

import pytest
from support.http import kept, send
from support.pictures import part, picture, words

pytestmark = pytest.mark.slow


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
