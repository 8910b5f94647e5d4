"""The endpoint plugin that vLLM loads: it puts our routes in place of vLLM's and builds the service."""

import asyncio
import atexit
import logging
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import REGISTRY
from vllm.platforms import current_platform

from warmline.kernels.vocabulary import Vocabulary
from warmline.scheduler import versions
from warmline.scheduler.gauges import read_gauges
from warmline.server import metrics
from warmline.server.api import (
    conversation_routes,
    conversations,
    inspection,
    models,
    routes,
    socket,
    storage,
)
from warmline.server.api.hosts import Hosts
from warmline.server.backends.local import LocalBackend
from warmline.server.config import Config, PlannerSettings
from warmline.server.engine import adapters, http
from warmline.server.engine.fingerprint import verdicts_path
from warmline.server.engine.generation import VllmEngine
from warmline.server.engine.images import Images
from warmline.server.engine.launch import api_keys
from warmline.server.engine.links import Links
from warmline.server.engine.model import CheckedModel, checked
from warmline.server.engine.ranks import Ranks
from warmline.server.engine.renderers import renderer_for
from warmline.server.engine.selftest import SelfTest
from warmline.server.engine.summary import announcing, summary
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.tables import TableBuilder
from warmline.server.masking.warmup import sample_grammars
from warmline.server.measuring.runner import Measuring
from warmline.server.measuring.verdicts import Verdicts, judged, load
from warmline.server.planner.plan import Limits
from warmline.server.planner.rewrites import Rewrite
from warmline.server.serving.saved import SavedTurns
from warmline.server.serving.service import Service
from warmline.server.threads import SWITCH_S
from warmline.server.turn import digest

_START_S = 60  # that a GPU's start waits for the measuring
_VERDICTS = {"yes": "on", "no": "off", "wrong": "turned off, since it would be served wrong"}

logger = logging.getLogger("vllm.warmline")


class Plugin:
    """The endpoint plugin, which wires all layers together."""

    name = "warmline"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        for module in (
            routes,
            socket,
            http,
            models,
            conversation_routes,
            conversations,
            storage,
            inspection,
            adapters,
        ):
            app.include_router(module.router)
        for lifespan in (app.state.args.warmline_drain.lifespan, announcing):
            app.include_router(APIRouter(lifespan=lifespan))

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        config: Config = args.warmline
        vllm_config = engine_client.vllm_config
        reasoning_parser = args.structured_outputs_config.reasoning_parser
        handler = versions.taking_token_ids(state.openai_serving_chat, args)
        engine = VllmEngine(handler, _limits(vllm_config, args), reasoning_parser, _ranks(vllm_config))

        engine.links = Links(args.allowed_media_domains or (), config.server.private_media)
        engine.links.install()

        model = await checked(renderer_for(state.online_renderer.renderer, args), args)
        for finding in model.findings:
            log = logger.warning if finding.verdict == "wrong" else logger.info
            log("Check of %s: %s. %s", finding.feature, _VERDICTS[finding.verdict], finding.detail)
        form, planner = model.profile.format, model.planner(engine.limits, config.planner)
        engine.think_tags = model.profile.think_tags or engine.think_tags
        engine.images = Images(model.renderer) if model.allows("images") else None
        compiler = MaskCompiler(form) if form else None
        markers, tables = [*form.markers, *(engine.think_tags or ())] if form else None, None
        if form and markers and config.mask.on_device:
            tokenizer, size = model.renderer.inner.tokenizer, vllm_config.model_config.get_vocab_size()
            stops = {*model.renderer.stops, tokenizer.eos_token_id} - {None}
            tables = TableBuilder(Vocabulary.bytes_of(tokenizer, size, markers), stops)

        self_test = SelfTest(engine_client, engine, planner, markers, tables)
        passed = await self_test.run() if config.server.self_test else "off"
        if compiler:
            await self_test.warm_up(sample_grammars(compiler, engine.think_tags))
        sys.setswitchinterval(SWITCH_S)

        store, workspaces, state.responses, state.recorder = args.warmline_files
        local = LocalBackend(engine, config, planner, compiler, tables)
        state.measuring = Measuring(local, current_platform.is_cpu())
        measure = partial(_measure, state.measuring, model, engine.limits, args)
        await measure("", "")
        state.adapters = adapters.Adapters(handler.models, engine.weights, state.measuring, measure)
        await state.adapters.adopt()
        in_ram = int(read_gauges(args.warmline_gauges)["ram_tier_tokens"])
        state.room = partial(local.room.share, engine.limits.gpu, in_ram)
        metrics.ROOM.set_function(state.room)
        state.stopping = asyncio.Event()
        state.warmline = Service(local, config, store, workspaces)
        if config.disk.size_gib and planner:
            saved = SavedTurns(args.warmline_disk / "turns", config.disk.turn_bytes, _stamp(model, args))
            atexit.register(saved.close)
            state.warmline.conversations.restore(saved)
        state.while_connected = http.while_connected
        state.forces_usage, state.excludes_tools = (
            args.enable_force_include_usage,
            args.exclude_tools_when_tool_choice_none,
        )
        state.tenants, state.vllm_key = args.warmline_tenants, next(iter(api_keys(args)), "")
        state.tenants.watch()
        state.hosts = Hosts([*config.server.allowed_hosts, args.host or ""])
        engine.trusted = state.tenants.trusted
        metrics.TENANT_NAMES.update(state.tenants.names)
        state.decode, blocks = (
            planner and planner.encoder.decode,
            read_gauges(args.warmline_gauges)["pool_blocks"],
        )
        is_mixed = engine.limits.has_states and blocks  # then some blocks hold states, and no tokens
        state.block_tokens = engine.limits.gpu / blocks if is_mixed else engine.limits.block
        state.read_gauges = partial(read_gauges, args.warmline_gauges)
        REGISTRY.register(metrics.SchedulerCollector(state.read_gauges))
        REGISTRY.register(metrics.TenantCollector())
        args.warmline_summary = partial(summary, args, vllm_config, state, model.findings, passed)
        logging.getLogger("uvicorn.access").addFilter(_without_query)


async def _measure(
    measuring: Measuring, model: CheckedModel, limits: Limits, args: Namespace, adapter: str, weights: str
) -> None:
    """A GPU is measured before the port opens. A CPU and an adapter are measured while it is idle."""
    config: Config = args.warmline
    path = await asyncio.to_thread(verdicts_path, args.warmline_data, model, args, config.planner, weights)
    known = (path and load(path)) or Verdicts(model=adapter or args.model)
    planner = model.planner(replace(limits, cache=None), PlannerSettings(notes=config.planner.notes))
    if planner is None:
        known = Verdicts(verdicts=dict.fromkeys(Rewrite, judged([], reason="its prompts can't be planned")))
    measuring.adopt(known, adapter)
    if planner and config.prefix == "auto" and not known.measured:
        await measuring.start(planner, path, 0 if adapter or current_platform.is_cpu() else _START_S, adapter)


def _without_query(record: logging.LogRecord) -> bool:
    """A search's words are a user's text."""
    if isinstance(record.args, tuple):
        record.args = tuple(part.partition("?")[0] if isinstance(part, str) else part for part in record.args)
    return True


def _limits(vllm_config: Any, args: Namespace) -> Limits:
    """The size of an operator's own connector isn't known."""
    cache, figures = vllm_config.cache_config, read_gauges(args.warmline_gauges)
    in_tiers = int(figures["ram_tier_tokens"] + figures["disk_tier_tokens"])
    is_known = in_tiers or not (vllm_config.kv_transfer_config or cache.kv_offloading_size)
    tokens, model = cache.kv_cache_size_tokens + in_tiers if is_known else None, vllm_config.model_config
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    has_states = (
        model.is_hybrid or model.is_attention_free or model.get_sliding_window() or len(set(kinds)) > 1
    )
    return Limits(model.max_model_len, cache.block_size, tokens, bool(has_states), cache.kv_cache_size_tokens)


def _stamp(model: CheckedModel, args: Namespace) -> str:
    """Stands for all that makes a prompt's tokens: the flags, the vocabulary, the template and our code."""
    config: Config = args.warmline
    vocabulary = repr(sorted(model.renderer.inner.tokenizer.get_vocab().items()))
    code = (file.read_bytes() for file in sorted(Path(metrics.__file__).parent.rglob("*.py")))
    options = repr((args.default_chat_template_kwargs, config.planner.notes, config.planner.volatile))
    return digest(args.warmline_settings, vocabulary, model.renderer.source, options, *code).hex()


def _ranks(vllm_config: Any) -> Ranks | None:
    parallel = vllm_config.parallel_config
    balanced_here = not (parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb)
    return Ranks(parallel.data_parallel_size) if parallel.data_parallel_size > 1 and balanced_here else None
