"""Checks at every start, on the real engine and model, that each of our hooks in vLLM holds.

A new vLLM release can break one without any error: the reply is a 200, and the prompt or the mask is wrong.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any

from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from warmline.kernels.syntax import Grammar, piece
from warmline.scheduler import versions
from warmline.scheduler.hints import Hints
from warmline.server.backends.engine import Job, PromptMismatch
from warmline.server.engine.generation import VllmEngine
from warmline.server.engine.proxy import EngineProxy
from warmline.server.engine.warm_runs import TENANT, Failed, WarmRuns, probe_length
from warmline.server.masking.policy import NO_CALLS
from warmline.server.masking.tables import TableBuilder
from warmline.server.planner.planner import Planner
from warmline.server.turn import Message, RequestError, Turn

_SECONDS = 900  # for one check; a GPU may compile kernels at its first request
_WORD = "zqj"  # that no model says by itself
_TESTED = f"Use vLLM {' or '.join(versions.TESTED)} (this is {versions.RELEASE})"
_ADVICE = {
    "prompt": "The model would not see the prompt that was planned. "
    + ("Drop --no-enable-prompt-token-ids if it is set. " if versions.GATES_TOKEN_IDS else "")
    + f"{_TESTED}.",
    "mask": f"Tool masks would not hold. {_TESTED}, and try --speculate off, with no --speculative-config.",
    "mask on the device": "Tool masks would not hold. Turn mask.on_device off; it needs model runner V2.",
    "lease": f"The scheduler would not keep or free a conversation's blocks. {_TESTED}.",
    "tiers": "Answers would be made from wrong blocks. Pass --kv-offloading-size 0, and no --kv-disk-size.",
    "answers": "Answers from the cache would be wrong. Pass --no-enable-prefix-caching.",
    "cache": f"Every turn would be prefilled again. {_TESTED}, or pass --no-enable-prefix-caching.",
}

logger = logging.getLogger("vllm.warmline")


class SelfTestError(Exception):
    """A check failed. The text says which, and what to do."""

    def __init__(self, check: str, finding: str) -> None:
        super().__init__(f"the self-test of the {check} failed: {finding}. {_ADVICE[check]}")
        self.check, self.finding = check, finding


@dataclass(frozen=True)
class SelfTest:
    """The parts of a server that is about to start. It keeps nothing in the ledger or the inspector."""

    client: Any  # vLLM's
    engine: VllmEngine
    planner: Planner | None
    markers: list[str] | None  # None if masks are off
    tables: TableBuilder | None

    async def run(self) -> str:
        """Returns what has passed, in words. Raises `SelfTestError`."""
        began = time.monotonic()
        async with self.engine.unrecorded():
            passed = [await self._check("prompt", self._prompt)]
            for checks in await asyncio.gather(*map(self._on_rank, self.engine.ranks)):
                passed += checks
            for rank in self.engine.ranks:  # one by one, so that no other request changes the rounding
                runs = WarmRuns(self.client, rank)
                passed += [await self._check("answers", runs.answers), await self._check("tiers", runs.tiers)]
        versions.forget_render_times()
        names = ", ".join(dict.fromkeys(filter(None, passed)))
        logger.info("Self-test passed in %.1f s: %s", time.monotonic() - began, names or "nothing applies")
        return f"passed: {names or 'nothing applies'}"

    async def warm_up(self, grammars: Sequence[Grammar]) -> None:
        """Has each engine read its vocabulary and walk it, so that no client's step waits for that."""
        hints = Hints(
            TENANT, grammar=piece(_WORD), markers=self.markers or [], warm_ups=[*grammars], is_probe=True
        )
        async with self.engine.unrecorded():
            await asyncio.gather(*(self._generate(hints, rank, 1) for rank in self.engine.ranks))

    async def _on_rank(self, rank: int | None) -> list[str]:
        hints = Hints(TENANT, token_hex(8), token_hex(8), is_probe=True)
        return [
            await self._check("mask", self._mask, hints, rank, False),
            await self._check("mask on the device", self._mask, hints, rank, True),
            await self._check("cache", self._cache, hints, rank),
            await self._check("lease", self._lease, hints, rank),
        ]

    async def _check(self, name: str, check: Callable[..., Awaitable[bool]], *args: Any) -> str:
        """Its name, or nothing if the check says that it doesn't apply."""
        try:
            async with asyncio.timeout(_SECONDS):
                return name if await check(*args) else ""
        except (Failed, PromptMismatch) as failure:
            found = str(failure)
        except Exception as error:
            logger.exception("The self-test of the %s raised an error", name)
            found = f"{type(error).__name__}, whose cause is in the log above"
        raise SelfTestError(name, found)

    async def _prompt(self) -> bool:
        """Through vLLM's chat handler, as every planned turn goes."""
        if self.planner is None:
            return False
        said = (Message("user", ("One?",)), Message("assistant", ("Two.",)), Message("user", ("Three?",)))
        turn = Turn(said, tenant=TENANT, sampling={"max_tokens": 1})
        try:
            tokens = self.planner.plan(turn, NO_CALLS, counting=True).tokens
        except RequestError:  # by a template that demands more than this
            return False
        if len(tokens) >= self.engine.limits.context:
            return False
        # The handler gets only the last message, so it can't arrive at these tokens by rendering.
        job = Job(replace(turn, messages=said[-1:]), NO_CALLS, tokens, Hints(TENANT, is_probe=True), None)
        proxy = self.engine.proxy(job)
        async for _ in await self.engine.start(job, proxy, None):
            pass
        if proxy.report.get("prompt") != tokens.tolist():
            raise Failed("the scheduler did not report the planned tokens")
        return True

    async def _mask(self, hints: Hints, rank: int | None, on_device: bool) -> bool:
        if self.markers is None or self.planner is None or (on_device and self.tables is None):
            return False
        grammar, table = piece(_WORD), None
        if self.tables and on_device:
            table = self.tables.table(grammar, wait=True)
            if table is None:
                raise Failed("no table was built")
        hints = replace(hints, grammar=grammar, markers=self.markers, covers_thinking=True, finite=on_device)
        proxy = await self._generate(hints, rank, 4, len(_WORD), table)
        text = self.planner.encoder.decode(proxy.generated[0]).strip()
        if not text.startswith(_WORD):
            raise Failed(f"only {_WORD!r} was allowed, and the model wrote {text!r}")
        return True

    async def _lease(self, hints: Hints, rank: int | None) -> bool:
        if not (length := await self._cacheable_length(hints, rank)):
            return False
        await self._generate(replace(hints, may_return=True), rank, length)
        if not (await self._generate(hints, rank, 1)).report["leased"]:
            raise Failed("a turn that may be continued left no lease")
        await self.engine.release(hints.tenant, hints.conversation)
        if (await self._generate(hints, rank, 1)).report["leased"]:
            raise Failed("a lease was not released")
        return True

    async def _cache(self, hints: Hints, rank: int | None) -> bool:
        if not (length := await self._cacheable_length(hints, rank)):
            logger.warning("Prefix caching is off or the context is too short, so no turn will be cached")
            return False
        await self._generate(hints, rank, length)
        if not (await self._generate(hints, rank, length)).usage.cached:
            raise Failed(f"a prompt of {length} tokens was sent twice, and none of it was cached")
        return True

    async def _cacheable_length(self, hints: Hints, rank: int | None) -> int:
        """By the scheduler's own blocks, which may be larger than the config's. 0 if nothing can hit."""
        report = (await self._generate(hints, rank, 1)).report
        if not report:
            raise Failed("the scheduler did not get the request's hints")
        length = probe_length(report)
        return length if report["caches"] and length + 1 < self.engine.limits.context else 0

    async def _generate(
        self, hints: Hints, rank: int | None, length: int, output: int = 1, table: bytes | None = None
    ) -> EngineProxy:
        """A prompt of `length` tokens that mean nothing. The same conversation gets the same cache."""
        proxy = EngineProxy(self.client, hints, None, None, table=table)
        word = self.client.renderer.tokenizer.encode("a", add_special_tokens=False)[-1]
        prompt = tokens_input([word] * length, cache_salt=hints.conversation)
        params = SamplingParams(max_tokens=output, temperature=0, output_kind=RequestOutputKind.FINAL_ONLY)
        async for _ in proxy.generate(prompt, params, token_hex(8), data_parallel_rank=rank):
            pass
        return proxy
