import os

import pytest
from support.relay import relaying
from support.sdks import Sdks

CONFIG = """
planner = { ledger_mb = 16, responses_mb = 4, parents_mb = 8 }  # so that a soak fills them
inspector = { memory_mb = 8 }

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

[routes.models]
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
    """Blocks of 32 tokens, 40,960 tokens in all, and two tenants. Its backends are itself, as tenant two."""
    config = tmp_path_factory.mktemp("config") / "warmline.toml"
    config.write_text(CONFIG.replace("RELAY", relay.url))
    os.environ["OTHER_KEY"] = "two"
    flags = (
        "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1281 --max-model-len 40000"
    )
    with start(random_model, *flags.split(), "--config", str(config), "--api-key", "one", "two") as client:
        relay.target = str(client.base_url)
        yield client
