"""Runs tasks in contexts of their own, and gives only their results."""

import asyncio
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

from pydantic import ValidationError
from pydantic_core import from_json

from warmline.server.backends.backend import Backend, Caller, GenerationRequest, finish
from warmline.server.config import describe
from warmline.server.context import definitions
from warmline.server.context.mentions import Mentions
from warmline.server.context.tools import references, result
from warmline.server.masking.policy import NO_CALLS, Mask
from warmline.server.masking.validation import violation
from warmline.server.reply import Ending, Usage
from warmline.server.serving.fork_points import ForkPoint
from warmline.server.serving.routing import Router
from warmline.server.shapes import json_format
from warmline.server.threads import TenantThreads, on
from warmline.server.turn import Call, Conversation, Json, Message, RequestError, Turn

logger = logging.getLogger("vllm.warmline")

AT_ONCE = 10  # for one conversation
DEFAULT_TOKENS = 1024

_INHERITED = ("temperature", "top_p", "top_k", "min_p", "seed", "cache_salt", "priority")


@dataclass(frozen=True)
class Tasks:
    """What is asked of a set of forks."""

    texts: Sequence[str]
    shared: bool = True
    schema: Json | None = None
    max_tokens: int = DEFAULT_TOKENS


@dataclass(frozen=True)
class Result:
    """What came of one fork."""

    output: Any  # text, or a value that fits the schema; None if it failed
    runs: tuple[Usage, ...]
    error: RequestError | None = None


class Forks:
    """The runner of forks, a few at a time for each conversation."""

    def __init__(self, router: Router, thread: TenantThreads) -> None:
        """`thread` is the store's."""
        self._router, self._thread = router, thread
        self._places: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, point: ForkPoint, tasks: Tasks, caller: Caller) -> list[Result]:
        places = self._places.setdefault(
            (point.turn.tenant, point.turn.conversation.id), asyncio.Semaphore(AT_ONCE)
        )

        async def one(text: str) -> Result:
            runs: list[Usage] = []
            try:
                async with places:
                    return Result(await self._output(point, tasks, text, caller, runs), tuple(runs))
            except RequestError as refusal:
                return Result(None, tuple(runs), refusal)
            except Exception:
                logger.exception("A fork failed")
                error = RequestError("the fork failed; the log has the cause", status=500)
                return Result(None, tuple(runs), error)

        return await asyncio.gather(*map(one, tasks.texts))

    async def answer(self, point: ForkPoint, call: Call, caller: Caller) -> tuple[Message, list[Usage]]:
        """The result of the model's own call, and the runs that it took."""
        try:
            asked = definitions.Fork.model_validate(call.arguments)
        except ValidationError as error:
            return result(call, f"Error: {describe(error)}"), []
        tokens = min(max(point.tools.limit // len(asked.tasks), 128), DEFAULT_TOKENS)
        results = await self.run(point, Tasks(asked.tasks, asked.context == "shared", None, tokens), caller)
        texts = (f"Error: {one.error}" if one.error else one.output for one in results)
        text = "\n\n".join(f"Result of task {number}:\n{text}" for number, text in enumerate(texts, 1))
        return result(call, text), [usage for one in results for usage in one.runs]

    async def _output(
        self, point: ForkPoint, tasks: Tasks, text: str, caller: Caller, runs: list[Usage]
    ) -> Any:
        backend, tools = self._router.for_forks(point.turn), point.tools
        thread = self._thread.of(point.turn.tenant)
        turn, mask = await on(thread, _opening, point, tasks, text, backend)
        while True:
            left = tasks.max_tokens - sum(usage.output for usage in runs)
            limited = replace(turn, sampling={**turn.sampling, "max_tokens": left})
            may_look = len(runs) < tools.max_steps and 2 * left > tasks.max_tokens  # the rest is the result's
            end = await finish(backend, GenerationRequest(limited, mask if may_look else NO_CALLS, caller))
            runs.append(end.usage)
            ending = end.endings[0]
            if not ending.message.calls or end.usage.output >= left:
                return await on(thread, _checked, ending, tasks)
            results = [await on(thread, tools.run, call, turn.history) for call in ending.message.calls]
            turn = replace(turn, messages=(*turn.messages, ending.message, *results))


def _opening(point: ForkPoint, tasks: Tasks, text: str, backend: Backend) -> tuple[Turn, Mask]:
    """A fork may look things up with the server's tools, and can change nothing."""
    turn, tools = point.turn, point.tools
    reading = tools.reading(tasks.shared and bool(references(turn.history)))
    if tasks.shared:
        reading = tuple(tool for tool in reading if tool in turn.tools)
        turn = replace(turn, messages=_through_reply(point))
    else:
        turn = replace(
            turn, messages=turn.head, tools=reading, conversation=Conversation(turn.conversation.id)
        )
    task = Message("user", (text,), where="tasks")
    if tools.workspace:
        (task,) = Mentions(tools.workspace, tools.sizes, backend.longest).expanded([task])
    rules = _rules(tasks, [tool.name for tool in reading if turn.tools != reading])
    task = replace(task, role=backend.interjecting_role(turn), parts=(*task.parts[:-1], f"{rules}{text}"))
    sampling = {key: turn.sampling.get(key) for key in _INHERITED}
    sampling["thinking_token_budget"] = tasks.max_tokens // 2
    if tasks.schema is not None:
        sampling["response_format"] = json_format("result", tasks.schema)
    turn = replace(turn.as_aside(sampling), messages=(*turn.messages, task))
    return turn, Mask("auto", reading, max_calls=4, narrowed=False) if reading else NO_CALLS


def _through_reply(point: ForkPoint) -> tuple[Message, ...]:
    """Templates and backends demand a result for each call."""
    messages, reply = point.turn.messages, point.reply
    if point.turn.prefill:
        messages, reply = messages[:-1], replace(reply, parts=(messages[-1].text + reply.text,))
    if not (reply.text or reply.calls or reply.reasoning):  # as after a prewarm
        return messages
    return (*messages, reply, *(result(call, "No result yet.") for call in reply.calls))


def _rules(tasks: Tasks, tools: Sequence[str]) -> str:
    """Short, since each shared fork prefills them."""
    rules = ["Do only the task below."] if tasks.shared else []
    rules += [f"Your only tools are {', '.join(tools)}."] if tools else []
    if tasks.schema is not None:
        compact = json.dumps(tasks.schema, ensure_ascii=False, separators=(",", ":"))
        rules += [f"Answer in JSON of this schema: {compact}"]
    return " ".join(rules) + "\n\n" if rules else ""


def _checked(ending: Ending, tasks: Tasks) -> Any:
    """Text that was cut off is still of use; a value is not."""
    text = ending.message.text
    if ending.message.calls or (ending.reason == "length" and (tasks.schema is not None or not text)):
        raise RequestError(
            f"the result was not finished within max_tokens, which is {tasks.max_tokens}", "max_tokens"
        )
    if tasks.schema is None:
        return text
    try:
        value = from_json(text or ending.message.reasoning, allow_inf_nan=False)
    except ValueError:
        raise RequestError("the result is not JSON", "schema", 502) from None
    if problem := violation(value, tasks.schema, tasks.schema):
        raise RequestError(f"the result doesn't fit the schema at {problem}", "schema", 502)
    return value
