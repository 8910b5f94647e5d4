"""Sets the simulator beside a run that was measured on a real GPU, for `warmline simulate --run`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from warmline.benchmarks.hardware import Hardware
from warmline.benchmarks.inputs import read_json, read_lines
from warmline.benchmarks.simulator import Simulation
from warmline.benchmarks.traces import MAX_PROMPT, Figures, Setup, TraceTurn, least_cache

_DEFAULT_SIZES = re.compile(r"(?i)llama-?3(\.1)?-8b(-instruct)?$")


class _Engine(BaseModel):
    tensor_parallel_size: int = Field(default=1, gt=0)
    data_parallel_size: int = Field(default=1, gt=0, le=1)
    max_num_seqs: int = Field(gt=0)
    max_num_batched_tokens: int = Field(gt=0)
    block_size: int | None = Field(default=None, gt=0)


class _Meta(BaseModel):
    model: str
    engine_kwargs: _Engine


class _Request(BaseModel, allow_inf_nan=False):
    input_toks: int = Field(gt=0, le=MAX_PROMPT)
    output_toks: int = Field(gt=0, le=MAX_PROMPT)
    queued_ts: float
    first_token_ts: float
    last_token_ts: float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.queued_ts < self.first_token_ts <= self.last_token_ts:
            raise ValueError("queued_ts, first_token_ts and last_token_ts must be in that order")
        return self


class _Times(NamedTuple):
    queued: float
    first: float
    last: float
    tokens: int


@dataclass(frozen=True)
class MeasuredRun:
    """The engine's settings and the requests of a run of stock vLLM."""

    meta: _Meta
    requests: list[_Request]

    @classmethod
    def read(cls, folder: Path) -> "MeasuredRun":
        """Raises ValueError with the file and the place in it."""
        folder = folder / "run" if (folder / "run").is_dir() else folder
        meta, lines = read_json(folder / "meta.json", _Meta), read_lines(folder / "requests.jsonl", _Request)
        if not lines:
            raise ValueError(f"{folder / 'requests.jsonl'}: there is no request in it")
        return cls(meta, sorted((request for _, request in lines), key=lambda one: one.queued_ts))

    @property
    def model(self) -> str | None:
        """None if `Hardware` has its sizes already. Meta's configs need an account."""
        return None if _DEFAULT_SIZES.search(self.meta.model) else self.meta.model

    def compared(self, hardware: Hardware, kv_tokens: int) -> dict[str, Figures]:
        """The simulator is given each request's sizes and its time of arrival, and no other time."""
        engine, asked = self.meta.engine_kwargs, self.requests
        setup = Setup("stock", len(asked), kv_tokens, hardware=hardware, block=engine.block_size or 16)
        setup = replace(setup, step_tokens=engine.max_num_batched_tokens, requests=engine.max_num_seqs)
        traces = [[TraceTurn(0, one.input_toks, 0, one.output_toks, [], False, None)] for one in asked]
        if kv_tokens < (least := least_cache(traces)):
            raise ValueError(
                f"a cache of {kv_tokens:,} tokens can't hold the largest request, which needs {least:,}"
            )
        replay = _Replay(traces, setup)
        replay.arrivals = [one.queued_ts - asked[0].queued_ts for one in asked]
        replay.run()
        real = [
            _Times(one.queued_ts, one.first_token_ts, one.last_token_ts, one.output_toks) for one in asked
        ]
        return {"measured": _figures(real), "simulated": _figures(replay.times)}


class _Replay(Simulation):
    """Requests that come at given times."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.arrivals: list[float] = []
        self.times: list[_Times] = []
        self._begun: dict[str, tuple[float, float]] = {}

    def _start_of(self, number: int) -> float:
        return self.arrivals[number]

    def _answered(self, request: Any, wait: float) -> None:
        super()._answered(request, wait)
        self._begun[request.request_id] = self.now - wait, self.now

    def _finish(self, request: Any) -> None:
        self.times.append(_Times(*self._begun[request.request_id], self.now, request.num_output_tokens))
        super()._finish(request)


def _figures(times: list[_Times]) -> Figures:
    paces = [(one.last - one.first) / (one.tokens - 1) for one in times if one.tokens > 1]
    return {
        "makespan_s": round(max(one.last for one in times) - min(one.queued for one in times), 3),
        "ttft_mean_s": round(fmean(one.first - one.queued for one in times), 4),
        "tpot_mean_ms": round(1000 * fmean(paces or [0]), 3),
    }
