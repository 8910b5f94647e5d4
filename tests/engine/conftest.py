"""Real servers. A start takes about a minute, so each is shared by the tests of a folder."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from support.browser import enter

from warmline.benchmarks.servers import COMMANDS, started

HERE = Path(__file__).parent

# vLLM spends a fifth of its start on inspecting the model's class, and keeps the result here.
os.environ.setdefault("VLLM_CACHE_ROOT", str(HERE.parents[1] / "build" / "vllm"))
os.environ.setdefault("NUMBA_OPT", "0")  # vLLM compiles its n-gram proposer at every start

# Engines that share a core spin against each other, so each gets its own threads, and no separate
# process for its worker, as on one GPU.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // int(workers), 1)))
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
# vLLM logs a 404 as an error, and also a run whose sampling forbids all that its mask allows.
EXPECTED = re.compile("Error with model|chatcmpl-unmeetable")
LOGGING = ["env", "VLLM_LOGGING_LEVEL=INFO"]  # a command that ran in this process has turned it down


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of one server go to one worker."""
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.xdist_group(item.path.relative_to(HERE).parts[0].removesuffix(".py")))


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    @contextmanager
    def start(*flags, under=()):
        log = tmp_path_factory.mktemp("server") / "log"
        command = [*LOGGING, *under, *COMMANDS["warmline"], *flags, "--data-dir", str(log.parent)]
        with started(command, log) as (url, process):
            with httpx.Client(base_url=url, headers={"authorization": "Bearer one"}, timeout=600) as client:
                client.pid, client.log = process.pid, log
                yield client
            errors = [line for line in log.read_text().splitlines() if " ERROR " in line]
            assert not [line for line in errors if not EXPECTED.search(line)][-40:]
            assert httpx.get(f"{url}/health").is_success

    return start


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def key():
    return "one"


@pytest.fixture
def page(browser, client, key):
    """It has been given the key. Nothing may come from elsewhere, and no script may fail."""
    with browser.new_context() as context:
        page, urls, errors = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(str(client.base_url.join("/inspector")))
        if key:
            enter(page, key)
        yield page
        assert page.title() == "Warmline inspector" and not page.locator("main img, main script").count()
        assert not errors and all(url.removeprefix("blob:").startswith(str(client.base_url)) for url in urls)
