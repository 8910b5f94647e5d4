"""Two data-parallel ranks, of which one is started apart, as on a further node."""

import re
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest
from support.http import eventually
from support.parallel import FLAGS, check_masks_leases_and_the_tier

from warmline.benchmarks.servers import COMMANDS, free_port, started

pytestmark = pytest.mark.slow

SHARED = f"{FLAGS} --data-parallel-size 2"
LOCAL = "--data-parallel-size-local 1 --data-parallel-address 127.0.0.1"


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_headless_rank_masks_and_killing_a_node_ends_its_engine(random_model, tmp_path):
    flags = f"{SHARED} {LOCAL} --data-parallel-rpc-port {free_port()} --data-dir {tmp_path}"
    command = ["env", "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo", "VLLM_LOGGING_LEVEL=INFO"]
    command += [*COMMANDS["warmline"], random_model, *flags.split()]
    with (tmp_path / "far.log").open("w") as log:
        far = subprocess.Popen(
            [*command, "--headless", "--data-parallel-start-rank", "1"], stderr=log, stdout=log
        )
    try:
        with (
            started(command, tmp_path / "log") as (url, near),
            httpx.Client(base_url=url, timeout=600) as client,
        ):
            for rank in "01":
                check_masks_leases_and_the_tier(client, rank == "0", **{"x-data-parallel-rank": rank})
            assert re.search("Self-test passed.*lease.*tiers", (tmp_path / "log").read_text())

            others = [child for node in (near, far) for child in psutil.Process(node.pid).children(True)]
            assert sum("EngineCore" in child.name() + "".join(child.cmdline()) for child in others) == 2
            near.kill()
            far.kill()
            eventually(lambda: all(map(has_ended, others)))
    finally:
        far.kill()
        far.wait()
