"""Two servers on one data folder, outside the checkout: installed from a wheel, and from a git URL."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from warmline.benchmarks.servers import running

ROOT = Path(__file__).parents[3]
FLAGS = "--load-format dummy --served-model-name tiny --num-gpu-blocks-override 1025 --max-model-len 24000"
FLAGS += " --config shared.toml --data-dir data --allowed-hosts gpu.example"


@pytest.fixture(scope="package")
def replicas(tmp_path_factory, random_model):
    """By how it was installed: its URL, and a way to stop it. Each has 1,024 blocks of 32 tokens."""
    folder = tmp_path_factory.mktemp("install")

    def run(command, *more, cwd=folder):
        done = subprocess.run([*command.split(), *more], cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def serve(name):
        run(f"uv venv {name} --python", sys.executable)
        run(f"uv pip install --python {name} --overrides overrides.txt", f"warmline[cpu] @ {origins[name]}")
        command = [str(folder / name / "bin" / "warmline"), "serve", random_model, *FLAGS.split()]
        own = stack.enter_context(ExitStack())
        stop = partial(own.close)
        stop.log, quiet = folder / f"{name}.log", ["env", "-u", "VLLM_LOGGING_LEVEL"]
        return name, (own.enter_context(running([*quiet, *command], stop.log, folder)), stop)

    left_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "uv.lock")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m Test"):
        run(f"git {command}", cwd=source)
    run("uv build --wheel --out-dir . source")
    (folder / "shared.toml").write_text('prefix = "stable"\nstore.shared = true')
    shutil.copy(ROOT / "overrides.txt", folder)
    origins = {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{source.as_uri()}"}
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            started = dict(threads.map(serve, origins))
        yield started
