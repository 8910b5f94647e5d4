"""Anthropic's Messages API: the reply."""

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace

from pydantic_core import from_json

from warmline.server.api import common, handover, messages_edits
from warmline.server.api.calls import SentCalls
from warmline.server.api.common import read, sse
from warmline.server.api.messages_in import CountRequest, MessagesRequest, to_turn
from warmline.server.api.responses_store import NO_RESPONSES, ResponseStore
from warmline.server.api.threads import Thread, ThreadNotFound
from warmline.server.reply import CallPiece, Compacted, Delta, Diagnosis, End, Event, Start, Usage
from warmline.server.turn import Json, RequestError

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "compaction": "compaction"}
_ITERATIONS = {"summary": "compaction", "message": "message"}


class Messages:
    """An `Exchange` in Anthropic's Messages."""

    path = "/v1/messages"
    shape: type[CountRequest] = MessagesRequest

    def __init__(
        self, body: Json, headers: Mapping[str, str], store: ResponseStore = NO_RESPONSES, tenant: str = ""
    ) -> None:
        self._thread = Thread(body, store, tenant) if body.get("thread") else None
        body = self._thread.body if self._thread else body
        request, self._body = read(self.shape, body), body
        self.id = common.new_id("msg", headers)
        self.options = request.warmline
        self.turn = replace(to_turn(request, body, headers), tenant=tenant)
        if self._thread:
            self.turn = replace(self.turn, cited=(*self.turn.cited, *self._thread.cited))
        self._sent = SentCalls()
        self._is_managed = request.context_management is not None
        self._blocks: list[Json] = []
        self._open: list[str] | None = None  # the pieces of the last block, while it is being written
        self._message: Json = {"id": self.id, "type": "message", "role": "assistant"}
        self._message["model"] = self.turn.model

    @staticmethod
    def error(refusal: RequestError) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        details = (
            {"details": {"error_code": "thread_not_found"}} if isinstance(refusal, ThreadNotFound) else {}
        )
        return {"type": "error", "error": {"type": kind, "message": str(refusal)} | details}

    def replayable(self) -> Json:
        return self._body

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for event in events:
            list(self._write(event))
        if self._thread:
            await self._thread.keep(self.turn, self._message)
        return self._message

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        async for event in events:
            written = list(self._write(event))
            if self._thread and isinstance(event, End):
                await self._thread.keep(self.turn, self._message)
            if written:
                yield "".join(map(sse, written))

    def stream_error(self, refusal: RequestError) -> str:
        return sse(self.error(refusal))

    def heartbeat(self) -> str:
        return sse({"type": "ping"})

    def _write(self, event: Event) -> Iterator[Json]:
        match event:
            case Start():
                self._message |= {"content": [], "stop_reason": None, "stop_sequence": None}
                self._message["usage"] = _usage(event.usage)
                if event.diagnosis:
                    self._message["diagnostics"] = {"cache_miss_reason": _miss_reason(event.diagnosis)}
                yield {"type": "message_start", "message": self._message}
            case Compacted():
                yield from self._compaction(event)
            case Delta():
                yield from self._append("thinking", event.reasoning)
                yield from self._append("text", event.text)
                for piece in event.calls:
                    yield from self._call(piece)
            case End():
                for piece in list(self._sent.rest(event.endings[0])):
                    yield from self._call(piece)
                yield from self._close()
                yield from self._end(event)

    def _compaction(self, event: Compacted) -> Iterator[Json]:
        summary: Json = {"content": None, "encrypted_content": None}
        yield self._begin({"type": "compaction"} | summary)
        if event.history:
            summary = {"content": event.history[0].text, "encrypted_content": handover.seal(event.history)}
        self._blocks[-1] |= summary
        yield self._event("delta", delta={"type": "compaction_delta"} | summary)
        yield self._event("stop")

    def _append(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if self._open is None or self._blocks[-1]["type"] != kind:
            yield from self._close()
            yield self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            self._open = []
        self._open.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _call(self, piece: CallPiece) -> Iterator[Json]:
        if self._sent.add(piece)[1]:
            yield from self._close()
            yield self._begin({"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}})
            self._open = []
        assert self._open is not None
        self._open.append(piece.arguments)
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": piece.arguments})

    def _begin(self, block: Json) -> Json:
        self._blocks.append(dict(block))
        return self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._open is not None:
            block = self._blocks[-1]
            text, self._open = "".join(self._open), None
            # Of a call that was cut off, the SDK too makes the members that are whole.
            block |= (
                {"input": from_json(text or "{}", allow_partial=True)}
                if "input" in block
                else {block["type"]: text}
            )
            if block["type"] == "thinking":
                block["signature"] = self.id  # clients send it back, which proves whose their request is
                yield self._event("delta", delta={"type": "signature_delta", "signature": self.id})
            yield self._event("stop")

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}

    def _end(self, end: End) -> Iterator[Json]:
        ending = end.endings[0]
        sequence = ending.stop if isinstance(ending.stop, str) and ending.reason == "stop" else None
        reason = _STOP_REASONS.get(ending.reason, "stop_sequence" if sequence else "end_turn")
        if reason == "max_tokens" and end.fills_window:
            reason = "model_context_window_exceeded"
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        report = common.report(end)
        totals: Json = {"usage": _usage(end.usage)}
        if end.report and end.report.iterations:
            runs = (one for one in end.report.iterations if one.kind in _ITERATIONS)
            totals["usage"]["iterations"] = [{"type": _ITERATIONS[r.kind]} | _usage(r.usage) for r in runs]
        if self._is_managed:
            totals["context_management"] = messages_edits.applied(self.turn.edits, end.tally)
        self._message = self._message | stop | {"content": self._blocks} | totals | report
        yield {"type": "message_delta", "delta": stop, **totals}
        yield {"type": "message_stop", **report}


class Count(Messages):
    """A request to count a prompt's tokens."""

    shape = CountRequest

    def counted(self, reduced: int, whole: int) -> Json:
        original = {"context_management": {"original_input_tokens": whole}} if self._is_managed else {}
        return {"input_tokens": reduced} | original


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt - usage.cached - usage.written,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": usage.written,
        "output_tokens": usage.output,
    }


def _miss_reason(diagnosis: Diagnosis) -> Json | None:
    if diagnosis.miss:
        cause = diagnosis.miss.cause
        kind = cause if cause in ("system_changed", "tools_changed") else "messages_changed"
        return {"type": kind, "cache_missed_input_tokens": diagnosis.miss.tokens}
    if diagnosis.result == "hit":
        return None
    return {"type": "previous_message_not_found" if diagnosis.result == "not_found" else "unavailable"}
