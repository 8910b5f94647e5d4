"""`warmline bench quality`: does the model do as well with notes and masks as with a fresh prompt?

With --models: does a stronger model gain?
"""

import argparse
import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from itertools import islice, pairwise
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
from warmline.benchmarks.revisions import REPORTED, TUNING, revision_cases


@dataclass(frozen=True)
class Arm:
    """One set-up whose quality is measured."""

    name: str
    prefix: str | None = None
    model: str | None = None  # by default the server's own
    floats: bool = False  # it declares each case's changing text volatile, and leaves out cases with none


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
    parser.add_argument("--limit", type=positive, help="questions to use, and changing texts (all)")
    parser.add_argument("--task", nargs="+", default=[""], help="those whose names begin so (all)")
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="MODEL",
        help="compare these, weakest first: names that --url serves, or models to start in turn",
    )
    ways = ["auto", "stable", "floating"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways, help="to set against off (all)")
    parser.add_argument("--tuning", action="store_true", help="other changing texts, to choose a wording on")
    parser.add_argument("--concurrency", type=positive, default=24)
    parser.add_argument(
        "--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the replies"
    )
    add_server_options(parser)
    args, flags = parser.parse_known_args(argv)
    arms: dict[str, list[Result]] = {}
    try:
        questions = read_questions(args.questions)[: args.limit]
        made = [
            *make_cases(questions),
            *islice(revision_cases(TUNING if args.tuning else REPORTED), args.limit),
        ]
        cases = [case for case in made if case.task.startswith(tuple(args.task))]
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
            own = [
                Arm(f"{server} {way}", way.replace("floating", "stable"), floats=way == "floating")
                for way in ("off", *args.ways)
            ]
            yield context, own if server == "warmline" else [Arm(server)]
    elif args.model or len(args.url or ()) > 1 or len(set(args.models)) < len(args.models):
        parser.error("--models takes distinct names, no --model, and one --url at most")
    elif args.url:
        for _, context in servers(parser, args, flags):
            yield context, [Arm(model, model=model) for model in args.models]
    else:
        for model in args.models:
            named = argparse.Namespace(**vars(args) | {"model": model})
            yield dict(servers(parser, named, flags))["warmline"], [Arm(model)]


async def _ask(client: httpx.AsyncClient, cases: Sequence[Case], arm: Arm, concurrency: int) -> list[Result]:
    name, prefix = arm.name, arm.prefix

    async def ask(case: Case) -> Result:
        keys = [token_hex(8)] * 2 if case.same_conversation else [token_hex(8), token_hex(8)]
        requests = list(zip((case.first | {"max_tokens": 1}, case.second), keys, strict=True))
        own = {"warmline": {"prefix": prefix, "volatile": [case.volatile] if arm.floats else []}}
        async with places:
            # With the planner off, or an old copy that is dropped, the first request only warms the cache.
            for body, key in requests[prefix == "off" or arm.floats :]:
                response = await client.post(
                    "/v1/chat/completions",
                    json=body | fixed | (own if prefix else {}),
                    headers={"x-session-id": key},
                )
                if response.is_error:
                    raise RuntimeError(f"{name} answered {response.status_code}: {response.text[:300]}")
        usage, message = response.json()["usage"], response.json()["choices"][0]["message"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        prefilled = 0 if prefix == "off" or arm.floats else usage["prompt_tokens"] - cached
        return Result(case.task, case.is_right(message), prefilled, message)

    async with client:
        fixed = {
            "model": arm.model or await served_model(client),
            "temperature": 0,
            "cache_salt": token_hex(16),
        }
        places = asyncio.Semaphore(concurrency)
        tasks = [asyncio.create_task(ask(case)) for case in cases if case.volatile or not arm.floats]
        return [await task for task in track(tasks, name, console=Console(stderr=True))]


def sign_test(won: int, lost: int) -> float:
    """The chance of a split at least so uneven, were both arms equally good."""
    return float(min(2 * sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / 2 ** (won + lost), 1))


def _table(arms: dict[str, list[Result]]) -> Table:
    """A way to plan is set against the planner off, and any other arm against the one before."""
    arms = {name: results for name, results in arms.items() if results}
    baselines = {new: old for old, new in pairwise(arms)}
    baselines |= {
        name: "warmline off" for name in baselines if name.startswith("warmline ") and name != "warmline off"
    }
    columns = [f"{name}: right (prefilled){', won / lost (p)' if name in baselines else ''}" for name in arms]
    grid = Table("task", "cases", *columns, box=box.MARKDOWN)
    tasks = {result.task for results in arms.values() for result in results}
    groups = {
        task.partition(":")[0]
        for task in tasks
        if sum(one.startswith(task.partition(":")[0]) for one in tasks) > 1
    }
    for task in sorted(tasks | groups):
        rows = {name: [one for one in results if one.task.startswith(task)] for name, results in arms.items()}
        cells = [_cell(row, rows.get(baselines.get(name, ""))) for name, row in rows.items()]
        grid.add_row(f"{task}: all" if task in groups else task, str(max(map(len, rows.values()))), *cells)
    return grid


def _cell(row: list[Result], baseline: list[Result] | None) -> str:
    cell = f"{sum(one.right for one in row)} ({sum(one.prefilled for one in row):,})".removesuffix(" (0)")
    if row and baseline:
        pairs = [(old.right, new.right) for old, new in zip(baseline, row, strict=True)]
        won, lost = pairs.count((False, True)), pairs.count((True, False))
        cell += f", {won} / {lost} ({sign_test(won, lost):.2f})"
    return cell if row else ""
