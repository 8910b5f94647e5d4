import pytest
from support.relay import relaying
from support.sdks import Sdks

CONFIG = """
prefix = "stable"
server.operator_keys_file = "operator.keys"

[tenants]
team = { keys_file = "team.keys" }
crowd = { keys_file = "crowd.keys" }
idle = { keys_file = "idle.keys" }
sockets = { keys_file = "sockets.keys" }
gateway = { keys_file = "gateway.keys", trust_kv_transfer = true }

[machines.read_first]
start = "unread"
states.unread = { allow = ["read"], mode = "required", next = [{ on = "success", to = "read" }] }
states.read = { deny = ["read"] }

[backends.other]
url = "RELAY/v1"
model = "tiny"
api_key_env = "OTHER_KEY"
vllm = true

[backends.plain]
url = "RELAY/v1"
model = "tiny"
api_key_env = "OTHER_KEY"

[backends.slow]
url = "RELAY/v1"
model = "tiny"
timeout_s = 5

[routes.models]
slow = "slow"
strong = "other"
hosted = "plain"
"""


@pytest.fixture(scope="package")
def relay():
    with relaying() as relay:
        yield relay


@pytest.fixture(scope="package")
def sdks(client):
    return Sdks(client)


@pytest.fixture(scope="package")
def client(start, random_model, relay, tmp_path_factory):
    """Blocks of 32 tokens, 40,960 tokens in all. Its backends are itself, as the tenant of the key "two".

    A named tenant's key is its name. Only a request with a `traceparent` is traced.
    """
    folder = tmp_path_factory.mktemp("config")
    (folder / "warmline.toml").write_text(CONFIG.replace("RELAY", relay.url))
    for name in ("operator", "team", "crowd", "idle", "sockets", "gateway"):
        (folder / f"{name}.keys").write_text(name)
    flags = (
        "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1281 --max-model-len 40000"
    )
    flags += f" --api-key one two --otlp-traces-endpoint {relay.url}/v1/traces"
    variables = "env OTHER_KEY=two OTEL_TRACES_SAMPLER=parentbased_always_off OTEL_BSP_SCHEDULE_DELAY=200"
    variables += " OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"
    config = ["--config", str(folder / "warmline.toml")]
    with start(random_model, *flags.split(), *config, under=variables.split()) as client:
        relay.target, client.keys = str(client.base_url), folder
        yield client
