"""Installed outside the checkout, the package serves. Two such servers then stand behind vllm-router."""

import asyncio
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from support.http import body, send

from warmline.benchmarks import workloads
from warmline.benchmarks.replay import Load, connect, replay
from warmline.benchmarks.servers import free_port, running

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FLAGS = ["--load-format", "dummy", "--served-model-name", "tiny", "--kv-cache-memory-bytes", "100000000"]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, random_model):
    """By how it was installed: its URL, and a way to stop it."""
    folder = tmp_path_factory.mktemp("install")

    def run(*command, cwd=folder):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    source = shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "uv.lock")
    )
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=source)
    run("uv", "build", "--wheel", "--out-dir", ".", "source")
    (folder / "overrides.txt").write_text("torch==2.13.0\ntorchvision==0.28.0\n")
    origins = {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{source.as_uri()}"}
    with ExitStack() as stack:
        started = {}
        for name, origin in origins.items():
            run("uv", "venv", "--python", sys.executable, name)
            run(
                "uv",
                "pip",
                "install",
                "--python",
                name,
                "--overrides",
                "overrides.txt",
                f"warmline[cpu] @ {origin}",
            )
            own = stack.enter_context(ExitStack())
            command = [str(folder / name / "bin" / "warmline"), "serve", random_model, *FLAGS]
            started[name] = own.enter_context(running(command, folder / f"{name}.log", folder)), own.close
        yield started


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_server_enforces_a_mask(replicas, origin):
    tools = [{"name": "ping", "parameters": {"type": "object", "additionalProperties": False}}]
    with httpx.Client(base_url=replicas[origin][0], timeout=120) as client:
        assert send(client, "chat", body("chat", "Hi", tools, "required", tokens=200)).calls[0] == (
            "ping",
            {},
        )


def test_replicas_behind_the_router_keep_their_hits_and_outlast_each_other(replicas, tmp_path):
    def hit_rate(url, midway=lambda: None):
        made = workloads.disturbed(workloads.generated(8, 6, 1500, 50, "router"), "clock")
        for steps in made:
            for step in steps:
                step.headers["x-session-id"] = step.body["prompt_cache_key"]
        ticks = iter(range(len(made) * 6))

        async def run():
            async with connect(url) as client:
                return await replay(client, made, Load(1, 2), lambda: next(ticks) == 8 and midway())

        samples, _ = asyncio.run(run())
        assert [sample.error for sample in samples if sample.error] == []
        return sum(sample.cached for sample in samples) / sum(sample.prompt for sample in samples)

    urls = [url for url, _ in replicas.values()]
    router = [
        sys.executable,
        "-m",
        "vllm_router.launch_router",
        "--host",
        "127.0.0.1",
        "--policy",
        "consistent_hash",
    ]
    router += [
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        str(free_port()),
        "--worker-urls",
        *urls,
    ]
    with running(router, tmp_path / "router.log") as url:
        alone = hit_rate(urls[0])
        assert hit_rate(url) >= 0.95 * alone > 0.7
        assert hit_rate(url, midway=replicas["git"][1]) > 0.7
