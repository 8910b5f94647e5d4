"""What must hold under every kind of parallelism."""

from secrets import token_hex

from support.grammars import closed
from support.http import body, eventually, gauge, kept, send

FLAGS = "--load-format dummy --num-gpu-blocks-override 129 --max-model-len 4000"
FLAGS += " --kv-offloading-size 1 --prefix exact"
TOOLS = [{"name": "ping", "parameters": closed()}]


def check_masks_leases_and_the_tier(client, is_counted=True, **headers):
    """The cache has 4,096 tokens. Another node's leases are not counted, but the self-test has tried one."""

    def ask(request):
        return send(client, "chat", request, headers=headers)

    request = body(
        "chat", token_hex(4) + " word" * 1000, TOOLS, "required", tokens=60, parallel_tool_calls=False
    )
    leases, first = gauge(client, "warmline_leases"), ask(request | {"session_id": token_hex(4)})
    assert first.calls == [("ping", {})]
    eventually(lambda: gauge(client, "warmline_leases") > leases or not is_counted)
    ask(body("chat", token_hex(4) + " flood" * 3900, tokens=1))
    again = ask(request)
    assert again.cached >= kept(first.prompt) and again.report["cached_in"]["ram"] > 800
    assert again.calls == first.calls
