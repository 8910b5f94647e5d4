"""The endpoint plugin that vLLM loads: it puts our routes in place of vLLM's and builds the service."""

import logging
from argparse import Namespace
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import REGISTRY
from vllm import envs
from vllm.renderers.hf import HfRenderer, resolve_chat_template, resolve_chat_template_content_format

from warmline.kernels.vocabulary import Vocabulary
from warmline.scheduler import versions
from warmline.scheduler.gauges import read_gauges
from warmline.server.api import conversations, inspection, routes, storage
from warmline.server.api.responses_store import ResponseStore
from warmline.server.api.tenants import tenant_for
from warmline.server.backends.local import LocalBackend
from warmline.server.config import Config
from warmline.server.engine import http
from warmline.server.engine.generation import VllmEngine
from warmline.server.engine.ranks import Ranks
from warmline.server.engine.selftest import SelfTest
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import find_format
from warmline.server.masking.tables import TableBuilder
from warmline.server.metrics import SchedulerCollector
from warmline.server.planner.planner import Limits, Planner
from warmline.server.planner.template import Template
from warmline.server.serving.service import Service

logger = logging.getLogger("vllm.warmline")


class Plugin:
    """The endpoint plugin, which wires all layers together."""

    name = "warmline"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        for module in (routes, http, conversations, storage, inspection):
            app.include_router(module.router)
        app.include_router(APIRouter(lifespan=app.state.args.warmline_drain.lifespan))

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        config: Config = args.warmline
        vllm_config = engine_client.vllm_config
        reasoning_parser = args.structured_outputs_config.reasoning_parser
        handler = versions.taking_token_ids(state.openai_serving_chat, args)
        engine = VllmEngine(handler, _limits(vllm_config), reasoning_parser, _ranks(vllm_config))

        planner = compiler = markers = tables = None
        if template := _template(state.online_renderer):
            parser = args.tool_call_parser
            call_format = find_format(template.source, parser) if parser else None
            compiler = MaskCompiler(call_format) if call_format else None
            stops = engine_client.model_config.try_get_generation_config().get("eos_token_id") or []
            stops = [stops] if isinstance(stops, int) else stops
            planner = Planner(
                template,
                engine.limits,
                config.planner,
                can_mask=compiler is not None,
                stops=stops,
                think_end=engine.think_tags[1] if engine.think_tags else "</think>",
            )
            markers = [*call_format.markers, *(engine.think_tags or ())] if call_format else None
            if markers is not None and config.mask.on_device:
                size, end = vllm_config.model_config.get_vocab_size(), template.tokenizer.eos_token_id
                tokens = Vocabulary.from_tokenizer(template.tokenizer, size, markers).tokens
                tables = TableBuilder(tokens, {*stops, end} - {None})
            logger.info("Chat template: %s", planner.traits.describe())
        else:
            logger.warning("This model has no Jinja chat template, so its prompts are served plainly")
        masks = f"on, for {args.tool_call_parser} calls" if compiler else "off: unknown call format"
        logger.info("Tool masks: %s", masks)

        if config.server.self_test:
            await SelfTest(engine_client, engine, planner, markers, tables).run()

        store, workspaces, state.recorder = args.warmline_files
        local = LocalBackend(engine, config, planner, compiler, tables)
        state.warmline = Service(local, config, store, workspaces)
        state.responses = ResponseStore(config.planner.responses_mb << 20)
        state.warmline.conversations.stores.append(state.responses)
        state.while_connected, state.with_heartbeat = http.while_connected, http.with_heartbeat
        state.tenants = {tenant_for(key): key for key in args.api_key or [envs.VLLM_API_KEY] if key}
        state.decode, state.block_tokens = planner and planner.encoder.decode, engine.limits.block
        state.read_gauges = partial(read_gauges, args.warmline_gauges)
        REGISTRY.register(SchedulerCollector(state.read_gauges))
        logging.getLogger("uvicorn.access").addFilter(_without_query)


def _without_query(record: logging.LogRecord) -> bool:
    """A search's words are a user's text."""
    if isinstance(record.args, tuple):
        record.args = tuple(part.partition("?")[0] if isinstance(part, str) else part for part in record.args)
    return True


def _limits(vllm_config: Any) -> Limits:
    cache = vllm_config.cache_config
    offloads = vllm_config.kv_transfer_config is not None or cache.kv_offloading_size
    tokens = None if offloads else cache.num_gpu_blocks * cache.block_size
    return Limits(vllm_config.model_config.max_model_len, cache.block_size, tokens)


def _ranks(vllm_config: Any) -> Ranks | None:
    parallel = vllm_config.parallel_config
    balanced_here = not (parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb)
    return Ranks(parallel.data_parallel_size) if parallel.data_parallel_size > 1 and balanced_here else None


def _template(online: Any) -> Template | None:
    """None where vLLM builds prompts in code, as for Harmony and Mistral's own tokenizer."""
    tokenizer, model = online.renderer.tokenizer, online.model_config
    is_jinja = isinstance(online.renderer, HfRenderer) and not online.use_harmony
    if not (is_jinja and getattr(tokenizer, "is_fast", False)):
        return None
    settings = versions.template_settings(online)
    source = resolve_chat_template(tokenizer, settings.chat_template, [], model_config=model)
    if source is None:
        return None
    content = resolve_chat_template_content_format(
        settings.chat_template, [], settings.chat_template_content_format, tokenizer, model_config=model
    )
    # A tokenizer may have one template for requests with tools and one for those without.
    own = settings.chat_template is None and tokenizer.chat_template
    return Template(
        tokenizer,
        None if own else source,
        wants_parts=content == "openai",
        defaults=settings.default_chat_template_kwargs,
    )
