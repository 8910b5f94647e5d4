"""Real servers. A start takes about a minute, so each is shared by the tests of a folder."""

from contextlib import contextmanager

import httpx
import pytest

from warmline.benchmarks.servers import COMMANDS, running


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    @contextmanager
    def start(*flags):
        log = tmp_path_factory.mktemp("server") / "log"
        with running([*COMMANDS["warmline"], *flags, "--data-dir", str(log.parent)], log) as url:
            with httpx.Client(base_url=url, headers={"authorization": "Bearer one"}, timeout=600) as client:
                yield client
            errors = [line for line in log.read_text().splitlines() if " ERROR " in line]
            assert not [line for line in errors if "Error with model" not in line][-40:]  # vLLM logs a 404 so
            assert httpx.get(f"{url}/health").is_success

    return start
