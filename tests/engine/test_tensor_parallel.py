"""Two workers that share each layer, with adapters."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.http import PATHS, as_tenant, body, eventually
from support.parallel import FLAGS, check_masks_leases_and_the_tier

pytestmark = pytest.mark.slow

LOAD, UNLOAD, OPERATOR = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", as_tenant("operator")
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def save_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8000, "target_modules": ["v_proj", "o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    draw, layer = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0.self_attn"
    weights = {
        f"{layer}.{module}.lora_{half}.weight": torch.randn(shape, generator=draw)
        for module in config["target_modules"]
        for half, shape in (("A", (8, 64)), ("B", (64, 8)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def client(start, random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "operator.keys").write_text("operator")
    (folder / "warmline.toml").write_text('server.operator_keys_file = "operator.keys"')
    flags = f"{FLAGS} --prefix auto --tensor-parallel-size 2 --api-key one --config {folder}/warmline.toml"
    flags += f" --enable-lora --lora-modules first={save_adapter(folder / 'first', 0)}"
    under = ["env", "VLLM_ENABLE_V1_MULTIPROCESSING=1"]
    with start(random_model, *flags.split(), "--hf-overrides", json.dumps(HEADS), under=under) as client:
        yield client


def ask(client, model):
    request = body("chat", " adapter" * 300, tokens=2, model=model, temperature=0)
    reply = client.post(PATHS["chat"], json=request).raise_for_status().json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["message"]["content"]


def test_masks_leases_and_the_tier(client):
    check_masks_leases_and_the_tier(client)


def test_only_an_operator_changes_adapters_and_each_fault_is_named(client, tmp_path):
    made = {"lora_name": "first", "lora_path": save_adapter(tmp_path / "own", 1)}
    assert [client.post(path, json=made).status_code for path in (LOAD, UNLOAD)] == [403, 403]
    for path, fields, cause in [
        (LOAD, {}, "load_inplace"),
        (LOAD, {"lora_name": "new", "lora_path": str(tmp_path)}, "no adapter in"),
        (LOAD, {"lora_name": client.get("/v1/models").json()["data"][0]["id"]}, "base model"),
        (UNLOAD, {"lora_name": "new"}, "is loaded"),
    ]:
        refused = client.post(path, json=made | fields, **OPERATOR)
        assert refused.is_client_error and cause in refused.json()["error"]["message"]


def test_new_weights_under_the_same_name_and_path_get_a_cache_of_their_own(client, tmp_path):
    made, answers = (
        {"lora_name": "tuned", "lora_path": str(tmp_path), "load_inplace": True},
        [ask(client, None)],
    )
    for seed in (1, 2, 1):
        save_adapter(tmp_path, seed)
        client.post(LOAD, json=made, **OPERATOR).raise_for_status()
        answers.append(ask(client, "tuned"))
    (_, base), (_, one), (_, two), (_, again) = answers
    assert [bool(cached) for cached, _ in answers[1:]] == [False, False, True]
    assert base != one != two and again == one
    client.post(UNLOAD, json=made, **OPERATOR).raise_for_status()
    assert client.post(PATHS["chat"], json=body("chat", "Hi", model="tuned")).status_code == 404


def test_an_adapter_is_measured_itself(client):
    def adapters():
        return client.get("/v1/warmline/overview").json()["rewrites"]["adapters"]

    eventually(lambda: adapters()["first"]["verdicts"])
    assert adapters().keys() == {"first"}
