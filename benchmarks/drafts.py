"""`warmline bench drafts`: real conversations with free replies, with and without speculation.

Three servers stay up and take each turn in rotation, so that one runs at a time and all meet the same noise.
"""

import argparse
import asyncio
import json
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex

import httpx
from prometheus_client.parser import text_string_to_metric_families
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmline.benchmarks import workloads
from warmline.benchmarks.arguments import positive, show
from warmline.benchmarks.intervals import ratio
from warmline.benchmarks.replay import Sample, connect, served_model, timed
from warmline.benchmarks.servers import COMMANDS, running
from warmline.benchmarks.workloads import Conversation

_STOCK, _SPECULATING, _OURS = "stock", "stock, speculating", "Warmline"
_CACHE = ("--kv-cache-memory-bytes", "2000000000")  # for each, since they share the machine
_CHOSEN = "Speculating with "  # in Warmline's log


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="warmline bench drafts",
        description=__doc__,
        epilog="Other flags go to vLLM.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--replay", nargs="+", type=Path, required=True, metavar="PATH", help="runs or recordings of Chat")
    add("--conversations", type=positive, default=3, help="of each path (3)")
    add("--turns", type=positive, default=8, help="of each conversation (8)")
    add("--output-tokens", type=positive, default=200, help="at most, in a reply (200)")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the samples and the logs")
    args, flags = parser.parse_known_args(argv)
    try:
        work = {
            path.name: [steps[: args.turns] for steps in workloads.replayed(path)[: args.conversations]]
            for path in args.replay
        }
        args.out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            urls = _start(stack, [*_CACHE, *flags], args.out)
            for name, conversations in work.items():
                samples, accepted = asyncio.run(_measure(urls, conversations, args.output_tokens))
                saved = {server: [*map(asdict, own)] for server, own in samples.items()}
                (args.out / f"drafts-{name}.json").write_text(json.dumps(saved))
                show(_table(name, samples, accepted))
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise SystemExit(f"warmline: {error}") from None


def _start(stack: ExitStack, flags: Sequence[str], folder: Path) -> dict[str, str]:
    """Stock is given the very proposer that Warmline chose."""
    log = folder / "warmline.log"
    ours = stack.enter_context(running([*COMMANDS["warmline"], *flags, "--speculate", "on"], log))
    if not (chosen := log.read_text().partition(_CHOSEN)[2].partition("\n")[0]):
        raise RuntimeError(f"{log} names no proposer. Give no --speculative-config, and log at INFO.")
    stock = [*COMMANDS["stock"], *flags]
    return {
        _STOCK: stack.enter_context(running(stock, folder / "stock.log")),
        _SPECULATING: stack.enter_context(
            running([*stock, "--speculative-config", chosen], folder / "drafts.log")
        ),
        _OURS: ours,
    }


async def _measure(
    urls: dict[str, str], conversations: Sequence[Conversation], tokens: int
) -> tuple[dict[str, list[Sample]], dict[str, float]]:
    """Each server's samples, and how many of its tokens were drafts."""
    async with AsyncExitStack() as stack:
        clients = {name: await stack.enter_async_context(connect(url)) for name, url in urls.items()}
        fields = {
            "model": await served_model(clients[_STOCK]),
            "cache_salt": token_hex(16),
            "max_tokens": tokens,
        }
        fields |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        before = {name: await _accepted(client) for name, client in clients.items()}
        samples: dict[str, list[Sample]] = {name: [] for name in clients}
        turns = [(number, *turn) for number, steps in enumerate(conversations) for turn in enumerate(steps)]
        for at, (number, turn, step) in enumerate(track(turns, "Replaying", console=Console(stderr=True))):
            for name in [*clients, *clients][at % len(clients) :][: len(clients)]:
                samples[name].append(
                    sample := await timed(clients[name], step, step.body | fields, number, turn)
                )
                if sample.error:
                    raise RuntimeError(f"{name}: {sample.error}")
        return samples, {name: await _accepted(client) - before[name] for name, client in clients.items()}


async def _accepted(client: httpx.AsyncClient) -> float:
    families = text_string_to_metric_families((await client.get("/metrics")).raise_for_status().text)
    name = "vllm:spec_decode_num_accepted_tokens_total"
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def _table(title: str, samples: dict[str, list[Sample]], accepted: dict[str, float]) -> Table:
    headings = "tokens written", "tokens a step", "prefill (s)", "decoding (s)", "turns a minute"
    grid = Table(title, *headings, "Warmline's, against it", box=box.MARKDOWN)
    for name, own in samples.items():
        written, seconds = sum(one.output for one in own), [one.seconds for one in own]
        prefill = sum(one.first_token_s for one in own)
        grid.add_row(
            name,
            f"{written:,}",
            f"{written / max(written - accepted[name], 1):.2f}",
            f"{prefill:.0f}",
            f"{sum(seconds) - prefill:.0f}",
            f"{60 * len(own) / sum(seconds):.2f}",
            "" if name == _OURS else ratio(seconds, [one.seconds for one in samples[_OURS]]),
        )
    return grid
