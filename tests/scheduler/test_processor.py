"""The logits processor, driven with the classes of vLLM's model runner V2."""

from types import SimpleNamespace

import pytest
from support.grammars import hermes, reply_grammar

from warmline.kernels.guide import Guides
from warmline.scheduler.hints import MARKERS, TABLE
from warmline.server.turn import Tool

pytestmark = pytest.mark.slow


def test_only_the_masked_request_is_masked_and_drafts_get_their_own_rows(
    random_model, tokenizer, vocabulary, monkeypatch
):
    import torch
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
    from vllm.v1.worker.gpu.sample.logits_processor.loader import build_custom_logits_processors
    from vllm.v1.worker.gpu.states import RequestState

    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # this vocabulary is too large for the interpreter
    states = RequestState(4, 64, 64, 0, len(tokenizer), torch.device("cpu"))
    config = SimpleNamespace(model_config=ModelConfig(model=random_model))
    (processor,) = build_custom_logits_processors(
        config, states, False, ["warmline.scheduler.processor:MaskProcessor"]
    )
    grammar = reply_grammar([Tool("read")], finite=True).grammar
    ours = Guides(vocabulary).table(grammar, [tokenizer.eos_token_id]).pack()
    clients = ours.decode("latin-1")  # the nearest that JSON comes

    def add(slot, table):
        states.prompt_len.np[slot] = 3
        states.prompt_len.copy_to_uva()
        return processor.add_request(slot, SamplingParams(extra_args={TABLE: table, MARKERS: []}))

    def allowed(slot, output):
        fed, rows = torch.tensor([0, *output]), torch.arange(len(output) + 1)
        slots = torch.tensor([slot])
        context = LogitsContext(slots.expand(len(fed)), slots, slots.numpy(), rows, fed, rows + 2, None)
        finite = processor.apply(torch.zeros(len(fed), len(tokenizer)), context).isfinite()
        return [bool(finite[row, token]) for row, token in enumerate(output)]

    good, bad = (tokenizer.encode(hermes(name, {"a": [1]})) for name in ("read", "write"))
    assert add(2, ours) and not add(1, clients)
    assert all(allowed(2, good)) and all(allowed(1, bad))
    assert tokenizer.decode(bad[allowed(2, bad).index(False)]) == "write"
    assert not add(2, clients) and all(allowed(2, bad))
