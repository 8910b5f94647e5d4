"""`warmline bench context`: what the model recalls of a long task, and what keeping it costs."""

import argparse
import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from secrets import token_hex

import httpx
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from warmline.benchmarks.arguments import add_server_options, positive, servers, show
from warmline.benchmarks.planted import SYSTEM, TOOLS, Json, Question, Task, make_task
from warmline.benchmarks.replay import connect, served_model

_FULL, _SLIDING, _OURS = "full history", "sliding window", "warmline"
_ANSWER_TOKENS, _ROUNDS = 160, 3


@dataclass
class Score:
    """What one way of handling a long task cost and recalled."""

    prefilled: int = 0
    longest: int = 0
    seconds: float = 0
    answers: list[Json] = field(default_factory=list)


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline bench context", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--tasks", type=positive, default=4, help="each has nine questions (4)")
    add("--steps", type=positive, default=12, help="in a task, 6 or more (12)")
    add("--lines", type=positive, default=50, help="in a result, of about 7 tokens (50)")
    add("--window", type=positive, default=2500, help="for the sliding window and for Warmline (2500)")
    add("--seed", type=positive, default=1, help="of the first task (1)")
    add("--out", type=Path, default=Path("bench-results"), metavar="DIR", help="for the answers")
    add_server_options(parser)
    args, flags = parser.parse_known_args(argv)
    if args.steps < 6:
        parser.error("--steps must be 6 or more")
    tasks = [make_task(args.seed + number, args.steps, args.lines) for number in range(args.tasks)]
    scores: dict[str, Score] = {}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for server, context in servers(parser, args, flags):
            with context as url:
                for way in (_OURS,) if server == _OURS else (_FULL, _SLIDING):
                    agent = Agent(connect(url, args.api_key), way, args.window)
                    scores[way if way == server else f"{server}, {way}"] = asyncio.run(agent.work(tasks))
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise SystemExit(f"warmline: {error}") from None
    (args.out / "context.json").write_text(
        json.dumps({name: asdict(own) for name, own in scores.items()}, indent=1)
    )
    show(_table(scores))


class Agent:
    """An agent whose steps are scripted. At the questions the model is free, and its calls are run."""

    def __init__(self, client: httpx.AsyncClient, way: str, window: int) -> None:
        self._client, self._way, self._window, self._score = client, way, window, Score()
        self._fields: Json = {}
        self._dropped = 0  # steps, by the sliding window

    async def work(self, tasks: Sequence[Task]) -> Score:
        async with self._client:
            self._fields = {"model": await served_model(self._client), "tools": TOOLS}
            await self._send([[{"role": "user", "content": "Warm up."}]], 2)
            self._score = Score()
            for task in track(tasks, self._way, console=Console(stderr=True)):
                self._fields["cache_salt"], self._dropped = token_hex(16), 0
                for done in range(1, len(task.steps)):
                    await self._send(task.steps[:done], 1)
                await self._trimmed(task.steps)
                dropped = self._dropped
                for question in task.questions:
                    self._dropped = dropped  # each is asked as if it were the only one
                    await self._ask(task, question)
        return self._score

    async def _ask(self, task: Task, question: Question) -> None:
        asked: list[Json] = [{"role": "user", "content": question.text}]
        for _ in range(_ROUNDS):
            message = await self._send([*task.steps, asked], _ANSWER_TOKENS)
            calls = message.get("tool_calls") or []
            asked += [{"role": "assistant", "content": message["content"], "tool_calls": calls}]
            asked += map(task.result, calls)
            if not calls:
                break
        said = [message for message in asked if message["role"] == "assistant"]
        right = question.answer in (message["content"] or "")
        self._score.answers.append(asdict(question) | {"right": right, "said": said})

    async def _send(self, steps: list[list[Json]], tokens: int) -> Json:
        body = self._fields | {"messages": await self._trimmed(steps), "max_tokens": tokens, "temperature": 0}
        body |= {"warmline": {"context": {"window": self._window}}} if self._way == _OURS else {}
        start = time.perf_counter()
        reply = await self._post("/v1/chat/completions", body)
        self._score.seconds += time.perf_counter() - start
        usage = reply["usage"]
        whole = {
            "prompt": usage["prompt_tokens"],
            "cached": (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        }
        for one in reply.get("warmline", {}).get("iterations", [whole]):  # summaries and hidden steps count
            self._score.prefilled += one["prompt"] - one["cached"]
            self._score.longest = max(self._score.longest, one["prompt"])
        return dict(reply["choices"][0]["message"])

    async def _trimmed(self, steps: list[list[Json]]) -> list[Json]:
        """The sliding window keeps the instructions and the request, and drops whole steps.

        Each trim loses the cache, so it trims only when it is full, and then to half.
        """

        def kept() -> list[Json]:
            own = [steps[0], *steps[1 + self._dropped :]]
            return [{"role": "system", "content": SYSTEM}, *(one for step in own for one in step)]

        async def is_over(tokens: int) -> bool:
            return bool(
                (await self._post("/tokenize", self._fields | {"messages": kept()}))["count"] > tokens
            )

        if self._way == _SLIDING and await is_over(self._window):
            while self._dropped < len(steps) - 2 and await is_over(self._window // 2):
                self._dropped += 1
        return kept()

    async def _post(self, path: str, body: Json) -> Json:
        response = await self._client.post(path, json=body)
        if response.is_error:
            raise RuntimeError(
                f"{self._way}: the server answered {response.status_code}: {response.text[:300]}"
            )
        return dict(response.json())


def _table(scores: dict[str, Score]) -> Table:
    kinds = ("constraint", "file", "one-off", "")
    headings = [f"{kind or 'all'} recalled" for kind in kinds]
    grid = Table("", *headings, "tokens prefilled", "longest prompt", "time (s)", box=box.MARKDOWN)
    for name, score in scores.items():
        marks = [[one["right"] for one in score.answers if one["kind"].startswith(kind)] for kind in kinds]
        cells = [f"{sum(own)} of {len(own)}" for own in marks]
        grid.add_row(name, *cells, f"{score.prefilled:,}", f"{score.longest:,}", f"{score.seconds:.0f}")
    return grid
