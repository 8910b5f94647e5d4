"""OpenAI's Chat Completions: the reply."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from secrets import token_hex

from warmline.server.api import common
from warmline.server.api.calls import CustomInput, SentCalls, wholes
from warmline.server.api.chat_in import ChatRequest, to_turn
from warmline.server.api.common import read, sse
from warmline.server.reply import CallPiece, Delta, End, Ending, Event
from warmline.server.shapes import without
from warmline.server.turn import Json, RequestError

_REASONING = ("reasoning", "reasoning_content")  # clients read one name or the other


class Chat:
    """An `Exchange` in Chat Completions."""

    path = "/v1/chat/completions"

    def __init__(self, body: Json, headers: Mapping[str, str], tenant: str = "") -> None:
        request, self._body = read(ChatRequest, body), body
        self.id = f"chatcmpl-{headers.get('x-request-id') or body.get('request_id') or token_hex(12)}"
        self.options = request.warmline
        self._wants_usage = bool(request.stream_options and request.stream_options.include_usage)
        self.turn = to_turn(request, body, headers, tenant)
        self._customs = {one.custom.name for one in request.tools if one.custom and one.type == "custom"}
        self._sent, self._inputs = (
            defaultdict[int, SentCalls](SentCalls),
            defaultdict[str, CustomInput](CustomInput),
        )

    def replayable(self) -> Json:
        return self._body

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        (end,) = [event async for event in events if isinstance(event, End)]
        for choice, ending in zip(end.chunk["choices"], end.endings, strict=True):
            message = ending.message
            choice["finish_reason"] = ending.reason
            calls = [self._call(whole, True, CustomInput()) for whole in wholes(ending)]
            choice["message"]["content"] = message.text or (None if calls else "")
            choice["message"] |= dict.fromkeys(_REASONING, message.reasoning or None)
            choice["message"].pop("tool_calls", None)
            if calls:
                choice["message"]["tool_calls"] = calls
        return end.chunk | {"id": self.id, "usage": _usage(end)} | common.report(end)

    async def stream(self, events: AsyncIterator[Event]) -> AsyncIterator[str]:
        async for event in events:
            if isinstance(event, Delta):
                (choice,) = event.chunk["choices"]
                delta = {**choice["delta"], "content": event.text}
                if event.reasoning:
                    delta |= dict.fromkeys(_REASONING, event.reasoning)
                if event.calls:
                    delta |= self._calls(choice["index"], event.calls)
                choice = {**choice, "delta": delta}
                yield sse({**event.chunk, "id": self.id, "choices": [choice]}, named=False)
            elif isinstance(event, End):
                base = without(event.chunk, "usage") | {"id": self.id}
                choices = [
                    one for at, ending in enumerate(event.endings) for one in self._closing(at, ending)
                ]
                chunks = [base | {"choices": [choice]} for choice in choices]
                if self._wants_usage:
                    chunks.append(base | {"choices": [], "usage": _usage(event)})
                chunks[-1] |= common.report(event)
                yield "".join(sse(chunk, named=False) for chunk in chunks) + "data: [DONE]\n\n"

    def stream_error(self, refusal: RequestError) -> str:
        return sse(common.openai_error(refusal), named=False) + "data: [DONE]\n\n"

    def heartbeat(self) -> str:
        """Load tools time the first chunk with a choice. They ask for the usage, whose chunk has none."""
        chunk = {"id": self.id, "object": "chat.completion.chunk", "created": int(time.time())}
        choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = [] if self._wants_usage else [choice]
        return sse(chunk | {"model": self.turn.model, "choices": choices}, named=False)

    def _calls(self, choice: int, pieces: Iterable[CallPiece]) -> Json:
        """A delta's field for them."""
        calls = []
        for piece in pieces:
            index, is_first = self._sent[choice].add(piece)
            call = self._call(piece, is_first, self._inputs[f"{choice} {piece.id}"])
            # In a chunk, OpenAI's SDK takes no type but "function".
            calls.append({"index": index} | (without(call, "type") if "custom" in call else call))
        return {"tool_calls": calls} if calls else {}

    def _call(self, piece: CallPiece, is_first: bool, custom: CustomInput) -> Json:
        kind = "custom" if piece.name in self._customs else "function"
        own = {"input": custom.feed(piece.arguments)} if kind == "custom" else {"arguments": piece.arguments}
        return {"id": piece.id, "type": kind, kind: {"name": piece.name} | own} if is_first else {kind: own}

    def _closing(self, index: int, ending: Ending) -> list[Json]:
        calls = self._calls(index, list(self._sent[index].rest(ending)))
        deltas: list[Json] = [{"delta": calls, "finish_reason": None}] if calls else []
        deltas.append({"delta": {}, "finish_reason": ending.reason, "stop_reason": ending.stop})
        return [{"index": index, "logprobs": None} | delta for delta in deltas]


def _usage(end: End) -> Json:
    usage, given = end.usage, end.chunk["usage"]
    details = {"cached_tokens": usage.cached, "cache_write_tokens": usage.written}
    thought = {"completion_tokens_details": {"reasoning_tokens": usage.reasoning}} if usage.reasoning else {}
    return (
        dict(given)
        | thought
        | {
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": (given.get("prompt_tokens_details") or {}) | details,
        }
    )
