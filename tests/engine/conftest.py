"""Real servers. A start takes about a minute, so each is shared by the tests of a folder."""

from contextlib import contextmanager

import httpx
import pytest

from warmline.benchmarks.servers import COMMANDS, running


@pytest.fixture(scope="session")
def start():
    @contextmanager
    def start(*flags):
        with running([*COMMANDS["warmline"], *flags]) as url:
            with httpx.Client(base_url=url, headers={"authorization": "Bearer one"}, timeout=600) as client:
                yield client
            assert httpx.get(f"{url}/health").is_success
            assert "warmline_planner_faults_total 0.0" in httpx.get(f"{url}/metrics").text

    return start
