"""What the newer release of vLLM changes."""

import re
import subprocess
import sys

import httpx
import pytest
from support.http import PATHS, body, gauge, send
from support.releases import NEWER, ROOT, on_gpu_path

from warmline.benchmarks.servers import COMMANDS, free_port, running

pytestmark = pytest.mark.slow


@pytest.fixture
def ignoring_plans(small_model, tmp_path):
    """With this flag, vLLM drops planned tokens and renders the messages that it was given."""
    flags = "--no-enable-prompt-token-ids --kv-cache-memory-bytes 10000000 --max-model-len 2048 --data-dir"
    return [*on_gpu_path(NEWER), *COMMANDS["warmline"], small_model, *flags.split(), str(tmp_path)]


def test_a_server_whose_plans_are_ignored_does_not_start(ignoring_plans):
    command = [*ignoring_plans, "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    (line,) = (line for line in done.stderr.splitlines() if "warmline: " in line)
    assert done.returncode == 1
    assert "self-test of the prompt failed" in line and "Drop --no-enable-prompt-token-ids" in line


def test_a_server_whose_tier_gives_back_other_blocks_starts_without_it(small_model, tmp_path):
    garbling = "import ctypes\nctypes.memmove = lambda target, _, size: ctypes.memset(target, 0x42, size)\n"
    (tmp_path / "sitecustomize.py").write_text(garbling)
    *before, paths = on_gpu_path(NEWER)
    before.append("VLLM_LOGGING_LEVEL=INFO")
    flags = "--kv-cache-memory-bytes 10000000 --max-model-len 2048 --kv-offloading-size 0.01"
    flags += " --prefix exact --data-dir"
    command = [*before, f"{paths}:{tmp_path}", *COMMANDS["warmline"], small_model, *flags.split(), tmp_path]
    with running(command, tmp_path / "log") as url, httpx.Client(base_url=url) as client:
        assert gauge(client, "warmline_ram_tier_tokens") == 0
    said = "Serving without the tiers, since the self-test found that with blocks from the ram tier"
    assert said in (tmp_path / "log").read_text()


def test_without_the_self_test_it_serves_each_whole_history_plainly(ignoring_plans, tmp_path):
    (tmp_path / "ours.toml").write_text("server.self_test = false")
    flags = ["--prefix=exact", "--enable-force-include-usage", "--exclude-tools-when-tool-choice-none"]
    command = [*ignoring_plans, *flags, "--config", str(tmp_path / "ours.toml")]
    with running(command, tmp_path / "log") as url, httpx.Client(base_url=url, timeout=600) as client:
        reply = send(client, "chat", body("chat", "Hi", system=" word" * 300, tokens=1))
        assert (
            reply.prompt > 300 and {"kind": "served_plainly", "where": "planner"} in reply.report["changes"]
        )
        assert gauge(client, "warmline_planner_faults_total") == 1

        # Two flags of vLLM's, which need a server of their own.
        tools, off = [{"name": "read", "description": "word " * 100}], {"add_special_tokens": True}
        sizes = [
            send(client, "chat", body("chat", "Hi", tools, mode, tokens=1) | off).prompt
            for mode in ("auto", "none")
        ]
        assert sizes[0] > 100 > sizes[1]
        assert '"completion_tokens"' in client.post(PATHS["chat"], json=body("chat", "Hi", stream=True)).text


def passes(*chosen):
    """These tests pass on the newer release, and are there."""
    command = [*on_gpu_path(NEWER), sys.executable, "-m", "pytest", "-q", *chosen]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and re.search(r"\d+ passed", done.stdout), done.stdout[-5000:]


def test_the_schedulers_own_tests_pass_and_every_field_of_its_requests_has_been_decided():
    """They cover sliding windows, recurrent layers and a CPU tier, which the small model lacks."""
    passes("-m", "slow", "tests/scheduler")
    passes("tests/api", "-k", "stock_vllm")


def test_the_renderers_that_are_written_in_python_conform(data):
    """They change from release to release, as a model's own template does not."""
    passes("tests/families", "-k", "deepseek-v4 or deepseek-v3.2 or tekken or gpt-oss or test_newer")
