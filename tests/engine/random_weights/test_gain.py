"""`gained_tokens`, beside what a real stock server computes for the same requests."""

import asyncio
from secrets import token_hex

import pytest
from support.http import as_tenant, forget_all, gauge

from warmline.benchmarks import workloads
from warmline.benchmarks.replay import connect, timed, to_send
from warmline.benchmarks.servers import COMMANDS, started

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stock(random_model, tmp_path_factory):
    flags = (
        "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1281 --max-model-len 40000"
    )
    with started(
        [*COMMANDS["stock"], random_model, *flags.split()], tmp_path_factory.mktemp("stock") / "log"
    ) as (url, _):
        yield url


def account(client):
    shown = client.get("/v1/warmline/overview").json()
    return {"all": shown["gained_tokens"]} | {
        cause: shown["gain"][cause] for cause in ("planner", "leases", "tiers")
    }


def compared(client, stock, steps):
    """The tokens that stock computed more, and our own account. What stock refuses is left out."""

    async def replayed():
        more, fixed = 0, {"model": "tiny", "cache_salt": token_hex(8)}
        async with connect(stock) as theirs, connect(str(client.base_url), "one") as ours:
            for step in steps:
                body = to_send(step, 1) | fixed
                if not (one := await timed(theirs, step, body, 0, 0)).error:
                    own = await timed(ours, step, body, 0, 0)
                    more += one.prompt - one.cached - (own.prompt - own.cached)
        return more

    forget_all(client)
    before, measured = account(client), asyncio.run(replayed())
    gain = {cause: tokens - before[cause] for cause, tokens in account(client).items()}
    print(f"\nmeasured {measured:,}, and by our account {gain}")
    return measured, gain


@pytest.mark.parametrize("event", ["clean", "clock"])
def test_on_the_recorded_clients(client, stock, data, event):
    conversations = workloads.disturbed(workloads.replayed(data / "clients"), event)
    measured, gain = compared(client, stock, [step for steps in conversations for step in steps])
    assert gain["all"] == pytest.approx(measured, rel=0.05) and gain["planner"] > 0.8 * measured > 30_000


def test_under_a_flood(client, stock):
    """Between an agent's turns come prompts that fill the cache."""
    steps = []
    for turns in zip(*workloads.generated(2, 3, 8000, 50, "flooded"), strict=True):
        flood = (
            {"messages": [{"role": "user", "content": token_hex(4) + " word" * 3000}]} for _ in range(12)
        )
        steps += [*turns, *map(workloads.Step, flood)]
    measured, gain = compared(client, stock, steps)
    assert gain["all"] == pytest.approx(measured, rel=0.05) and gain["leases"] > 0.95 * measured > 15_000


def test_it_is_zero_for_plain_conversations_and_the_metrics_agree(client, stock):
    conversations = workloads.generated(3, 5, 1500, 50, "plain")
    steps = [step for turns in zip(*conversations, strict=True) for step in turns]
    measured, gain = compared(client, stock, steps)
    assert measured == 0 and set(gain.values()) == {0}
    rows = client.get("/v1/warmline/overview", **as_tenant("operator")).json()["tenants"]
    assert gauge(client, "warmline_gained_tokens") == sum(row["gained_tokens"] for row in rows)
