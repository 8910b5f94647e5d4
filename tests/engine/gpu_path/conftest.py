"""For each release of vLLM, a server with the defaults, and one that speculates and masks on the device."""

import json
import re

import pytest
import torch
from support.grammars import hermes
from support.http import eventually
from support.releases import INSTALLED, RELEASES, on_gpu_path
from transformers import LlamaConfig, LlamaForCausalLM


@pytest.fixture(scope="package")
def small_model(tmp_path_factory, tokenizer):
    """Granite's template with 2,000 tokens, since the interpreter's time for a step grows with those.

    One layer of random weights, with a liking for closing an object, so that free arguments end.
    """
    folder = tmp_path_factory.mktemp("small-model")
    calls = [hermes(name, {"ones": [1] * 9}) for name in ("read", "write")]
    words = [tokenizer.decode([token]) for token in range(256, 3000)] + [" word", *calls] * 50
    small = tokenizer.train_new_from_iterator(words, 2000)
    small.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(small), max_position_embeddings=65536, eos_token_id=small.eos_token_id, **shape
        )
    ).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 10  # the last norm makes this about 8
    for token in range(len(small)):
        text = small.decode([token])
        liking = 0.3 * ("}" in text) - 0.2 * ('{"' in text) + 0.02 * len(text) - 1 * text.isspace()
        model.lm_head.weight[token, 0] = liking
    model.bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="package", params=RELEASES)
def release(request):
    return request.param


def serving(start, release, model, tokens, *flags):
    size = f"--num-gpu-blocks-override {tokens // 32 + 1} --max-model-len {tokens} --max-num-seqs 8"
    with start(
        model, *size.split(), "--served-model-name", "tiny", *flags, under=on_gpu_path(release)
    ) as client:
        log = client.log.read_text()
        assert f"version {release}" in log and "Self-test passed" in log and "untested" not in log
        assert re.search("Self-test passed.* tiers", log)
        assert "V2 Model Runner" in log or release != INSTALLED  # the newer one has no other
        eventually(lambda: client.get("/v1/warmline/overview").json()["rewrites"]["measured"])
        client.pool, client.first_metrics = tokens, client.get("/metrics").text
        client.first_overview = client.get("/v1/warmline/overview").json()
        yield client


@pytest.fixture(scope="package")
def plain(start, release, small_model):
    yield from serving(start, release, small_model, 24_000, "--kv-offloading-size", "0.05")


@pytest.fixture(scope="package")
def speculating(start, release, small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "ours.toml").write_text('mask.on_device = true\nspeculate = "on"')
    drafts = json.dumps({"method": "suffix", "num_speculative_tokens": 3})
    (folder / "vllm.yaml").write_text(
        "seed: 0" if release == INSTALLED else f"speculative-config: '{drafts}'"
    )
    files = [part for name in ("ours.toml", "vllm.yaml") for part in ("--config", str(folder / name))]
    yield from serving(
        start, release, small_model, 2048, *files, "--kv-offloading-size=0.01", "--kv-disk-size=0.01"
    )
