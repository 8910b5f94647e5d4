"""OpenAI's Responses API: the reply."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from itertools import count, takewhile
from secrets import token_hex
from typing import Any

from warmline.server.api import common, handover
from warmline.server.api.calls import CustomInput, SentCalls
from warmline.server.api.common import read, sse
from warmline.server.api.lanes import Lane
from warmline.server.api.responses_in import History, ResponsesRequest, item_id, seal, to_turn
from warmline.server.api.responses_rows import Addition
from warmline.server.api.responses_store import NO_RESPONSES, ResponseStore, needs_store
from warmline.server.api.stored_conversations import StoredConversation, with_ids
from warmline.server.reply import CallPiece, Compacted, Delta, Diagnosis, End, Event, Start, Usage
from warmline.server.shapes import without
from warmline.server.turn import Call, Edits, Json, RequestError, Summarising

_ECHOED = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "prompt_cache_key", "prompt_cache_retention", "user")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}, "store": True},
    **{"text": {"format": {"type": "text"}}, "truncation": "disabled"},
}
_REASONS = {"tools_changed": "tools_changed", "reduced": "context_compacted"}
_RESULTS = {"hit": "cache_hit", "not_found": "comparison_response_not_found", "unavailable": "unavailable"}
# For each kind of call: the field that streams, and its events' name.
STREAMED = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class Responses:
    """An `Exchange` in OpenAI's Responses."""

    path = "/v1/responses"

    def __init__(
        self,
        body: Json,
        headers: Mapping[str, str],
        store: ResponseStore = NO_RESPONSES,
        tenant: str = "",
        lane: Lane | None = None,
    ) -> None:
        """A request that came over a WebSocket has a `lane`."""
        request = self._request = read(ResponsesRequest, {"input": []} | body if needs_store(body) else body)
        request.input = [store.resolve(tenant, item) for item in request.input]
        self._store, self._body, self._lane = store, body, lane
        self._conversation, self._previous = None, None
        if (previous := request.previous_response_id) and request.conversation:
            raise RequestError("previous_response_id can't be used with conversation", "conversation")
        if request.conversation:
            self._conversation = StoredConversation(store, tenant, request.conversation)
            self._previous = self._conversation.latest()
        elif previous:
            self._previous = (lane and lane.get(tenant, previous)) or store.get(
                tenant, previous, "previous_response_id"
            )
        self.id = common.new_id("resp", headers)
        self.options = request.warmline
        earlier, known = (self._previous.items, self._previous.read) if self._previous else ([], None)
        self._items, self._history = [*earlier, *request.input], History.of(request, body, earlier, known)
        whole = self._history.copy()
        self.turn, self._toolbox = (
            replace(to_turn(request, whole, body, headers), tenant=tenant),
            whole.toolbox,
        )

        self._numbers = count()
        self._output: list[Json] = []
        self._open: list[str] | None = None  # the pieces of the last item, while it is being written
        self._sent, self._custom, self._logprobs = SentCalls(), CustomInput(), list[Json]()
        self.truncates = request.truncation == "auto"
        self._response: Json = {
            **{"id": self.id, "object": "response", "created_at": int(time.time()), "model": self.turn.model},
            **{"status": "in_progress", "output": []},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()},
            **({"conversation": {"id": request.conversation}} if request.conversation else {}),
        }

    def replayable(self) -> Json:
        return without(self._body, "previous_response_id", "conversation") | {"input": self._items}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for event in events:
            list(self._write(event))
        await self._keep()
        return self._response

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        yield "".join(sse(self._event(step, response=self._response)) for step in ("created", "in_progress"))
        async for event in events:
            written = list(self._write(event))
            if isinstance(event, End):  # a client may go on as soon as it has the end
                await self._keep()
            if written:
                yield "".join(map(sse, written))

    async def _keep(self) -> None:
        is_stored, conversation = self._request.store is not False, self._conversation
        new = Addition(self._response, self._request.input, self._previous, self._history, is_stored)
        if conversation and self._previous:
            new = replace(new, given=with_ids(new.given, self._previous.items))
            is_stored &= await self._store.keep(self.turn, new, conversation.add_response)
        elif is_stored:
            is_stored = await self._store.keep(self.turn, new)
        self._response["store"] = is_stored
        if self._lane:
            await self._store.run(self.turn.tenant, self._lane.ended, new, is_stored)

    def stream_error(self, refusal: RequestError) -> str:
        code = "invalid_prompt" if refusal.status < 500 else "server_error"
        error = {"code": code, "message": str(refusal)}
        return sse(self._event("failed", response=self._response | {"status": "failed", "error": error}))

    def heartbeat(self) -> str:
        """Once there is output, an SDK would take a whole response for the new state of things."""
        if self._response["status"] != "in_progress":  # its last events have their numbers already
            return ""
        kind = self._output[-1]["type"] if self._open is not None else ""
        if kind in STREAMED:
            return sse(self._item_event(f"{STREAMED[kind][1]}.delta", delta=""))
        if kind in ("message", "reasoning"):
            return sse(
                self._item_event(f"{_part(kind, '')['type']}.delta", content_index=0, delta="", logprobs=[])
            )
        return sse(self._event("in_progress", response=self._response | {"output": self._output}))

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        own = {} if name.startswith("output_item") else {"item_id": self._output[-1]["id"]}
        return self._event(name, output_index=len(self._output) - 1, **own, **fields)

    def _write(self, event: Event) -> Iterator[Json]:
        match event:
            case Start(diagnosis=Diagnosis() as diagnosis):
                self._response["prompt_cache_diagnostics"] = _diagnostics(diagnosis)
            case Compacted(history=(_, *_)):
                sealed = handover.seal(event.history)
                item = {"id": f"cmp_{token_hex(12)}", "type": "compaction", "encrypted_content": sealed}
                self._output.append(item)
                yield from (self._item_event(f"output_item.{step}", item=item) for step in ("added", "done"))
            case Delta():
                yield from self._append("reasoning", event.reasoning)
                logprobs = (
                    _logprobs(event.chunk) if not (event.reasoning or event.calls) or event.text else []
                )
                yield from self._append("message", event.text, logprobs)
                for piece in event.calls:
                    yield from self._call(piece)
            case End():
                yield from self._end(event)

    def _append(self, kind: str, text: str, logprobs: Sequence[Json] = ()) -> Iterator[Json]:
        if not text:
            return
        if self._open is None or self._output[-1]["type"] != kind:
            yield from self._close("completed")
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            name = item_id("msg" if kind == "message" else "rs", self.id, len(self._output))
            self._output.append({"id": name, "type": kind, "status": "in_progress", "content": [], **own})
            self._open, self._logprobs = [], []
            yield self._item_event("output_item.added", item=self._output[-1])
            yield self._item_event("content_part.added", content_index=0, part=_part(kind, ""))
        self._open.append(text)
        self._logprobs += logprobs
        yield self._item_event(
            f"{_part(kind, '')['type']}.delta", content_index=0, delta=text, logprobs=logprobs
        )

    def _close(self, status: str) -> Iterator[Json]:
        if self._open is None:
            return
        item, text, self._open = self._output[-1], "".join(self._open), None
        if "call_id" in item:
            yield from self._called(item, text, status)
            return
        part = _part(item["type"], text) | ({"logprobs": self._logprobs} if self._logprobs else {})
        item = self._output[-1] = item | {"status": status, "content": [part]}
        if item["type"] == "reasoning" and "reasoning.encrypted_content" in self._request.include:
            item["encrypted_content"] = seal(text)
        yield self._item_event(f"{part['type']}.done", content_index=0, text=text, logprobs=self._logprobs)
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_event("output_item.done", item=item)

    def _call(self, piece: CallPiece) -> Iterator[Json]:
        if self._sent.add(piece)[1]:
            yield from self._close("completed")
            item = self._toolbox.item(Call(piece.id, piece.name, {})) | {"status": "in_progress"}
            self._output.append(item | ({STREAMED[item["type"]][0]: ""} if item["type"] in STREAMED else {}))
            self._open, self._custom = [], CustomInput()
            yield self._item_event("output_item.added", item=self._output[-1])
        assert self._open is not None
        kind = self._output[-1]["type"]
        self._open.append(
            text := self._custom.feed(piece.arguments) if kind == "custom_tool_call" else piece.arguments
        )
        if text and kind in STREAMED:
            yield self._item_event(f"{STREAMED[kind][1]}.delta", delta=text)

    def _called(self, item: Json, text: str, status: str) -> Iterator[Json]:
        field, name = STREAMED.get(item["type"], ("", ""))
        item = self._output[-1] = (
            item | {"status": status} | ({field: text} if field else {"arguments": common.arguments(text)})
        )
        if field:
            yield self._item_event(f"{name}.done", name=item["name"], **{field: text})
        yield self._item_event("output_item.done", item=item)

    def _end(self, end: End) -> Iterator[Json]:
        ending, usage = end.endings[0], end.usage
        if ending.reason == "compaction" and end.report:
            if not self._output:
                causes = "; ".join(change.where for change in end.report.changes)
                raise RequestError(f"nothing was compacted: {causes}", status=500)
            usage = Usage(*map(sum, zip(*(astuple(one.usage) for one in end.report.iterations), strict=True)))
        status = "incomplete" if ending.reason == "length" and not self.turn.prewarm else "completed"
        for piece in list(self._sent.rest(ending)):
            yield from self._call(piece)
        yield from self._close("completed" if ending.message.calls and not ending.cut else status)
        report = common.report(end)
        self._response |= report | {
            "status": status,
            "output": self._output,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.written},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        yield self._event(status, response=self._response, **report)


class InputTokens(Responses):
    """`/v1/responses/input_tokens`, which counts a prompt."""

    def counted(self, reduced: int, whole: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": reduced}


class Compact(Responses):
    """`/v1/responses/compact`. Its output is the next input, so instructions and loaded tools stay."""

    def __init__(
        self, body: Json, headers: Mapping[str, str], store: ResponseStore, tenant: str = ""
    ) -> None:
        super().__init__(body | {"input": body.get("input") or [], "store": False}, headers, store, tenant)
        self._conversation = None  # it is read, and nothing is added
        if not self.turn.history:
            raise RequestError("input: there is nothing to compact", "input")
        edits = Edits(summarising=Summarising(now=True, pause=True))
        self.turn = replace(self.turn, stream=False, edits=edits)

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        response = await super().whole(events)
        leading = list(takewhile(lambda item: item.get("role") in ("system", "developer"), self._items))
        loading = ("additional_tools", "tool_search_output")
        loaded = [item for item in self._items[len(leading) :] if item.get("type") in loading]
        kept = [*map(_as_output, leading), *loaded]
        own = {key: response[key] for key in ("id", "created_at", "usage", "warmline")}
        return own | {"object": "response.compaction", "output": [*kept, *response["output"]]}


def _as_output(item: Json) -> Json:
    text = item.get("content")
    content = {"content": [{"type": "input_text", "text": text}]} if isinstance(text, str) else {}
    return {"id": f"msg_{token_hex(12)}", "type": "message", "status": "completed"} | item | content


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(chunk: Json) -> list[Json]:
    return [*((chunk["choices"][0].get("logprobs") or {}).get("content") or ())]


def _diagnostics(diagnosis: Diagnosis) -> Json:
    if diagnosis.miss is None:
        return {"type": _RESULTS[diagnosis.result]}
    return {
        "type": "cache_miss",
        "reason": _REASONS.get(diagnosis.miss.cause, "input_changed"),
        "cache_missed_tokens": diagnosis.miss.tokens,
        "comparison_reusable_tokens": diagnosis.reusable,
    }
