"""The self-test's comparisons of runs from the cache with runs that compute everything."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from random import Random
from secrets import token_hex
from typing import Any

from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from warmline.scheduler.hints import EMPTY, RELEASE, Hints
from warmline.server.engine.proxy import EngineProxy, tell_schedulers
from warmline.server.turn import Json

TENANT = "self-test"  # no key's hash has this form
_PROSE = "Seven quick agents read twelve long files, and each of them wrote one short answer."
_BLOCKS = 3  # of a prompt that must hit: its last block is computed again, and a drafter drops one more
_BEFORE, _REPLY = 6, 14  # tokens: the reply begins so many before a place where its state is kept
# In a log-probability: after a copy, between runs that are cut alike, and between runs whose kernels differ.
_EXACT, _SAME, _SIMILAR = 0.001, 0.05, 0.5
_TRIES = 3  # each with another prompt, since rounding can tip a choice of experts

logger = logging.getLogger("vllm.warmline")


class Failed(Exception):
    """What a check found."""


class _Differs(Failed):
    """Log-probabilities are further apart than rounding explains."""


@dataclass(frozen=True)
class _Run:
    odds: dict[int, float]  # the log-probabilities of the likeliest first tokens
    proxy: EngineProxy


def probe_length(report: Json) -> int:
    """Of a prompt that must hit, by a report of the scheduler's."""
    stride = report["reply_stride"]
    return int((_BLOCKS * report["block"] // stride + 1) * stride - _BEFORE)


class WarmRuns:
    """The runs on one data-parallel rank. Each check raises `Failed`, or says whether it applies."""

    def __init__(self, client: Any, rank: int | None) -> None:
        """`client` is vLLM's."""
        self._client, self._rank, self._used = client, rank, list[Hints]()
        self._words = client.renderer.tokenizer.encode(_PROSE, add_special_tokens=False)

    async def answers(self) -> bool:
        """A hit in a prompt, and one in a reply that was generated, with whatever speculation is on."""
        return await self._tried(self._answers, await self._report())

    async def tiers(self) -> bool:
        """It empties every rank's cache."""
        report = await self._report()
        return bool(report["tiers"]) and await self._tried(self._tiers, report)

    async def _tried(self, check: Callable[[list[int]], Awaitable[bool]], report: Json) -> bool:
        length = probe_length(report)
        if not report["caches"] or length + 2 * _REPLY >= self._client.model_config.max_model_len:
            return False
        for seed in range(_TRIES):
            try:
                return await check(Random(seed).choices(self._words, k=length))
            except _Differs:
                if seed + 1 == _TRIES:
                    raise
            finally:
                while self._used:
                    await tell_schedulers(self._client, f"{RELEASE}{TENANT}:{self._used.pop().conversation}")
        return False

    async def _answers(self, prompt: list[int]) -> bool:
        first = await self._run(talk := self._new(), prompt, _REPLY)
        cached = (await self._run(talk, prompt)).proxy.usage.cached
        cold = await self._run(cut := self._new(cached), prompt)
        _compare(cold, await self._run(cut, prompt), _SAME, "with a prompt from the cache")

        following = [*prompt, *first.proxy.generated[0], *self._words[:2]]
        warm = await self._run(talk, following)
        allowed = _SIMILAR + 4 * _distance(first.odds, cold.odds)
        cold = await self._run(self._new(warm.proxy.usage.cached), following)
        _compare(cold, warm, allowed, "with a reply from the cache")
        return True

    async def _tiers(self, prompt: list[int]) -> bool:
        cold = await self._run(talk := self._new(), prompt)
        warm, loaded = await self._run(talk, prompt), []
        exact = _EXACT + 4 * _distance(cold.odds, warm.odds)
        for at, tier in enumerate(warm.proxy.report["tiers"]):
            while (await self._report())["copying"]:
                await asyncio.sleep(0.01)
            await tell_schedulers(self._client, EMPTY + ("gpu", "ram")[at])
            await self._run(self._new(), prompt[::-1])  # overwrites what emptying leaves behind
            again = await self._run(talk, prompt)
            if again.proxy.loaded[at]:
                is_cut_alike = again.proxy.usage.cached == warm.proxy.usage.cached
                _compare(
                    warm, again, exact if is_cut_alike else _SIMILAR, f"with blocks from the {tier} tier"
                )
            else:
                logger.warning("The self-test's prompt did not come back from the %s tier", tier)
            loaded.append(again.proxy.loaded[at])
        return all(loaded)

    def _new(self, cut: int = 0) -> Hints:
        """A conversation with a cache of its own, whose prefill is `cut` after so many tokens."""
        self._used.append(Hints(TENANT, token_hex(8), is_probe=True, checkpoints=[cut + 1] * bool(cut)))
        return self._used[-1]

    async def _report(self) -> Json:
        return (await self._run(Hints(TENANT, is_probe=True), self._words[:1])).proxy.report

    async def _run(self, hints: Hints, tokens: list[int], output: int = 1) -> _Run:
        hints = replace(hints, lease=token_hex(8), may_return=output > 1)
        proxy, most = EngineProxy(self._client, hints, None, None), self._client.model_config.max_logprobs
        params = SamplingParams(
            max_tokens=output, temperature=0, ignore_eos=True, logprobs=min(most, 5) if most >= 0 else 5
        )
        params.output_kind = RequestOutputKind.FINAL_ONLY
        prompt = tokens_input(tokens, cache_salt=hints.conversation or TENANT)
        (last,) = [
            one async for one in proxy.generate(prompt, params, token_hex(8), data_parallel_rank=self._rank)
        ]
        return _Run({token: one.logprob for token, one in last.outputs[0].logprobs[0].items()}, proxy)


def _compare(right: _Run, other: _Run, allowed: float, circumstance: str) -> None:
    if (distance := _distance(right.odds, other.odds)) > allowed or distance == math.inf:
        raise _Differs(f"{circumstance}, a log-probability is off by {distance:.3g}")


def _distance(ones: dict[int, float], others: dict[int, float]) -> float:
    """A token that one run doesn't list is at most as likely there as the last that it does."""
    distances = [
        abs(odds - theirs[token]) if token in theirs else odds - min(theirs.values())
        for own, theirs in ((ones, others), (others, ones))
        for token, odds in own.items()
        if odds != theirs.get(token)
    ]
    return math.inf if any(map(math.isnan, distances)) else max(distances, default=0)
