import asyncio
import sys

import pytest

from warmline.benchmarks import workloads
from warmline.benchmarks.replay import Load, connect, replay
from warmline.benchmarks.servers import free_port, running

pytestmark = pytest.mark.slow


def test_replicas_behind_the_router_keep_their_hits_and_outlast_each_other(replicas, tmp_path):
    def hit_rate(url, midway=lambda: None):
        made = workloads.disturbed(workloads.generated(8, 6, 1500, 50, "router"), "clock")
        ticks = iter(range(len(made) * 6))

        async def run():
            async with connect(url) as client:
                return await replay(client, made, Load(1, 2), lambda: next(ticks) == 8 and midway())

        samples, _ = asyncio.run(run())
        assert [sample.error for sample in samples if sample.error] == []
        return sum(sample.cached for sample in samples) / sum(sample.prompt for sample in samples)

    urls = [url for url, _ in replicas.values()]
    # A retry goes to the same replica until its circuit opens, so that must open before the retries run out.
    flags = "--host 127.0.0.1 --policy consistent_hash --cb-failure-threshold 2"
    flags += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    router = [sys.executable, "-m", "vllm_router.launch_router", *flags.split(), "--worker-urls", *urls]
    with running(router, tmp_path / "router.log") as url:
        alone = hit_rate(urls[0])
        assert hit_rate(url) >= 0.95 * alone > 0.7
        assert hit_rate(url, midway=replicas["git"][1]) > 0.7
