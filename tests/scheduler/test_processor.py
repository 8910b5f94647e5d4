"""The logits processor, driven with the classes of vLLM's model runner V2."""

from types import SimpleNamespace

import pytest
from support.grammars import hermes, reply_grammar

from warmline.scheduler.hints import Hints
from warmline.scheduler.settings import Settings
from warmline.server.turn import Tool

pytestmark = pytest.mark.slow


def test_only_the_masked_request_is_masked_and_drafts_get_their_own_rows(
    random_model, tokenizer, monkeypatch
):
    import torch
    from vllm.config import ModelConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
    from vllm.v1.worker.gpu.sample.logits_processor.loader import build_custom_logits_processors
    from vllm.v1.worker.gpu.states import RequestState

    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)
    monkeypatch.setenv("WARMLINE_SCHEDULER", "{}")
    Settings(device_argument="secret").to_environment()
    states = RequestState(4, 64, 64, 0, len(tokenizer), torch.device("cpu"))
    config = SimpleNamespace(model_config=ModelConfig(model=random_model))
    (processor,) = build_custom_logits_processors(
        config, states, False, ["warmline.scheduler.processor:MaskProcessor"]
    )
    payload = vars(Hints(grammar=reply_grammar([Tool("read")], finite=True).grammar, finite=True))

    def add(slot, key):
        states.prompt_len.np[slot] = 3
        states.prompt_len.copy_to_uva()
        return processor.add_request(slot, SamplingParams(extra_args={key: payload}))

    def allowed(slot, output):
        fed, rows = torch.tensor([0, *output]), torch.arange(len(output) + 1)
        slots = torch.tensor([slot])
        context = LogitsContext(slots.expand(len(fed)), slots, slots.numpy(), rows, fed, rows + 2, None)
        finite = processor.apply(torch.zeros(len(fed), len(tokenizer)), context).isfinite()
        return [bool(finite[row, token]) for row, token in enumerate(output)]

    good, bad = (tokenizer.encode(hermes(name, {"a": [1]})) for name in ("read", "write"))
    assert add(2, "secret") and not add(1, "guess")
    assert all(allowed(2, good)) and all(allowed(1, bad))
    assert tokenizer.decode(bad[allowed(2, bad).index(False)]) == "write"
    assert not add(2, "guess") and all(allowed(2, bad))
