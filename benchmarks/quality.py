"""`warmline bench quality`: does the model do as well with notes and masks as with a fresh prompt?

With --models: does a stronger model gain?
"""

import argparse
import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from math import comb
from pathlib import Path
from secrets import token_hex

import httpx
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmline.benchmarks.arguments import add_server_options, positive, servers, show
from warmline.benchmarks.bfcl import read_questions
from warmline.benchmarks.cases import Case, make_cases
from warmline.benchmarks.replay import connect, served_model


@dataclass(frozen=True)
class Arm:
    """One set-up whose quality is measured."""

    name: str
    prefix: str | None = None
    model: str | None = None  # by default the server's own


@dataclass(frozen=True)
class Result:
    """How an arm did on a case."""

    task: str
    right: bool
    prefilled: int  # 0 where it isn't measured
    reply: object


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench quality", description=__doc__, allow_abbrev=False)
    parser.add_argument("questions", type=Path, metavar="BFCL.json", help="beside its possible_answer folder")
    parser.add_argument("--limit", type=positive, help="questions to use (all)")
    parser.add_argument("--task", nargs="+", default=[""], help="those whose names begin so (all)")
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="MODEL",
        help="compare these, weakest first: names that --url serves, or models to start in turn",
    )
    parser.add_argument("--concurrency", type=positive, default=24)
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the replies"
    )
    add_server_options(parser)
    args, flags = parser.parse_known_args(argv)
    arms: dict[str, list[Result]] = {}
    try:
        questions = read_questions(args.questions)[: args.limit]
        cases = [case for case in make_cases(questions) if case.task.startswith(tuple(args.task))]
        if not cases:
            raise ValueError(f"no task begins with {' or '.join(map(repr, args.task))}")
        args.out.mkdir(parents=True, exist_ok=True)
        for context, own in _arms(parser, args, flags):
            with context as url:
                for arm in own:
                    arms[arm.name] = asyncio.run(
                        _ask(connect(url, args.api_key), cases, arm, args.concurrency)
                    )
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise SystemExit(f"warmline: {error}") from None
    replies = {name: list(map(asdict, results)) for name, results in arms.items()}
    (args.out / "quality.json").write_text(json.dumps(replies, indent=1))
    show(_table(arms))


def _arms(
    parser: argparse.ArgumentParser, args: argparse.Namespace, flags: Sequence[str]
) -> Iterator[tuple[AbstractContextManager[str], list[Arm]]]:
    """Each server, and what is measured on it."""
    if not args.models:
        for server, context in servers(parser, args, flags):
            prefixes = ("off", "stable") if server == "warmline" else ()
            yield context, [Arm(f"{server} {prefix}", prefix) for prefix in prefixes] or [Arm(server)]
    elif args.model or len(args.url or ()) > 1 or len(set(args.models)) < len(args.models):
        parser.error("--models takes distinct names, no --model, and one --url at most")
    elif args.url:
        for _, context in servers(parser, args, flags):
            yield context, [Arm(model, model=model) for model in args.models]
    else:
        for model in args.models:
            own = argparse.Namespace(**vars(args) | {"model": model})
            yield dict(servers(parser, own, flags))["warmline"], [Arm(model)]


async def _ask(client: httpx.AsyncClient, cases: Sequence[Case], arm: Arm, concurrency: int) -> list[Result]:
    name, prefix = arm.name, arm.prefix

    async def ask(case: Case) -> Result:
        keys = [token_hex(8)] * 2 if case.same_conversation else [token_hex(8), token_hex(8)]
        requests = list(zip((case.first | {"max_tokens": 1}, case.second), keys, strict=True))
        async with places:
            # With the planner off, the first request would only warm the cache, as it does for stock.
            for body, key in requests[prefix == "off" :]:
                response = await client.post(
                    "/v1/chat/completions", json=body | fixed, headers={"x-session-id": key}
                )
                if response.is_error:
                    raise RuntimeError(f"{name} answered {response.status_code}: {response.text[:300]}")
        usage, message = response.json()["usage"], response.json()["choices"][0]["message"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        prefilled = 0 if prefix == "off" else usage["prompt_tokens"] - cached
        return Result(case.task, case.is_right(message), prefilled, message)

    async with client:
        fixed = {
            "model": arm.model or await served_model(client),
            "temperature": 0,
            "cache_salt": token_hex(16),
        }
        fixed |= {"warmline": {"prefix": prefix}} if prefix else {}
        places = asyncio.Semaphore(concurrency)
        tasks = [asyncio.create_task(ask(case)) for case in cases]
        return [await task for task in track(tasks, name, console=Console(stderr=True))]


def sign_test(won: int, lost: int) -> float:
    """The chance of a split at least so uneven, were both arms equally good."""
    return float(min(2 * sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / 2 ** (won + lost), 1))


def _table(arms: dict[str, list[Result]]) -> Table:
    """The last column sets the last arm against the one before it, case by case."""
    grid = Table(
        "task", "cases", *(f"{name}: right (prefilled)" for name in arms), "won / lost (p)", box=box.MARKDOWN
    )
    tasks = sorted({result.task for results in arms.values() for result in results})
    for task in ["call", *tasks]:
        rows = [[result for result in results if result.task.startswith(task)] for results in arms.values()]
        pairs = [(old.right, new.right) for old, new in zip(rows[-2:][0], rows[-1], strict=True)]
        won, lost = pairs.count((False, True)), pairs.count((True, False))
        cells = [f"{sum(r.right for r in row)} ({sum(r.prefilled for r in row):,})" for row in rows]
        cells = [cell.removesuffix(" (0)") for cell in cells]
        label = "call: all" if task == "call" else task
        grid.add_row(label, str(len(pairs)), *cells, f"{won} / {lost} ({sign_test(won, lost):.2f})")
    return grid
