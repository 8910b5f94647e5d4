import pytest

CONFIG = """
[machines.read_first]
start = "unread"
states.unread = { allow = ["read"], mode = "required", next = [{ on = "success", to = "read" }] }
states.read = { deny = ["read"] }
"""


@pytest.fixture(scope="package")
def client(start, random_model, tmp_path_factory):
    """Blocks of 32 tokens, 40,960 tokens in all, and two tenants."""
    config = tmp_path_factory.mktemp("config") / "warmline.toml"
    config.write_text(CONFIG)
    flags = (
        "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1281 --max-model-len 40000"
    )
    with start(random_model, *flags.split(), "--config", str(config), "--api-key", "one", "two") as client:
        yield client
