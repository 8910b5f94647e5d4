"""LoRA adapters. Each has a cache and verdicts of its own, which go by its weights and not by its name."""

import asyncio
import copy
import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from vllm import envs
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest
from vllm.lora.utils import get_adapter_absolute_path

from warmline.server.api.common import MAX_ID, Shape, read
from warmline.server.api.transport import AS_TEXT, OwnRoute, read_json, taking
from warmline.server.measuring.runner import Measuring
from warmline.server.turn import RequestError, digest

router = APIRouter(route_class=OwnRoute)


class Unload(Shape):
    """The body of a request to unload an adapter."""

    lora_name: str = Field(min_length=1, max_length=MAX_ID)


class Load(Unload):
    """The body of a request to load one."""

    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class Adapters:
    """The adapters that are loaded. For the event loop."""

    def __init__(
        self,
        models: Any,
        weights: dict[str, str],
        measuring: Measuring,
        measure: Callable[[str, str], Awaitable[None]],
    ) -> None:
        """`models` is vLLM's `OpenAIServingModels`. `measure` takes an adapter's name and its hash."""
        self._models, self.weights, self._measuring, self._measure = models, weights, measuring, measure
        self._changing = asyncio.Lock()

    async def adopt(self) -> None:
        """Those of `--lora-modules`."""
        for name, request in self._models.lora_requests.items():
            self.weights[name] = await asyncio.to_thread(_hash_of, request.lora_path)
            await self._measure(name, self.weights[name])

    async def load(self, asked: Load) -> str:
        """New weights get a new slot, so a reply that is running ends with those that it began with."""
        name = asked.lora_name
        async with self._changing:
            if name in self._models.lora_requests and not asked.load_inplace:
                raise RequestError(
                    f"the adapter {name!r} is loaded already. Set load_inplace to replace it.", "lora_name"
                )
            weights, empty = await asyncio.to_thread(_hash_of, asked.lora_path), copy.copy(self._models)
            empty.lora_requests = {}
            given = asked.model_dump(include={*Load.model_fields} - {"load_inplace"})
            if not isinstance(said := await empty.load_lora_adapter(LoadLoRAAdapterRequest(**given)), str):
                raise RequestError(f"the adapter {name!r} was not loaded: {said.error.message}", "lora_path")
            self._measuring.forget(name)
            self._models.lora_requests[name], self.weights[name] = empty.lora_requests[name], weights
            await self._measure(name, weights)
        return said

    async def unload(self, name: str) -> str:
        async with self._changing:
            if self._models.lora_requests.pop(name, None) is None:
                raise RequestError(f"no adapter {name!r} is loaded", "lora_name", 404)
            self.weights.pop(name, None)
            self._measuring.forget(name)
        return f"Success: LoRA adapter '{name}' removed successfully."


@router.post("/v1/load_lora_adapter", openapi_extra=taking(Load))
async def load_adapter(request: Request) -> Response:
    return PlainTextResponse(
        await _adapters(request).load(read(Load, await read_json(request))), headers=AS_TEXT
    )


@router.post("/v1/unload_lora_adapter", openapi_extra=taking(Unload))
async def unload_adapter(request: Request) -> Response:
    adapters = _adapters(request)
    return PlainTextResponse(
        await adapters.unload(read(Unload, await read_json(request)).lora_name), headers=AS_TEXT
    )


def _adapters(request: Request) -> Adapters:
    """With keys, the middleware has let only an operator through."""
    state = request.app.state
    if not (state.tenants.has_keys or envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING):
        problem = (
            "changing adapters takes an operator's key, or with no keys VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        )
        raise RequestError(problem, status=403)
    if not state.args.enable_lora:
        raise RequestError("the server was started without --enable-lora")
    adapters: Adapters = state.adapters
    return adapters


def _hash_of(path: str) -> str:
    """It downloads an adapter that is named by its repository."""
    try:
        files = [one for one in sorted(Path(get_adapter_absolute_path(path)).glob("*")) if _is_read(one)]
        hashes = []
        for one in files:
            with one.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").digest())
    except (OSError, ValueError) as error:
        raise RequestError(f"lora_path: {error}", "lora_path") from None
    if not hashes:
        raise RequestError(f"lora_path: there is no adapter in {path[:200]!r}", "lora_path", 404)
    return digest(*hashes).hex()


def _is_read(file: Path) -> bool:
    return file.name.startswith("adapter_") and file.is_file()
