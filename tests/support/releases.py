"""Runs either release of vLLM on the GPU's code path, with no GPU.

That is model runner V2 and async scheduling, with Triton's interpreter for the kernels. The newer release
has no CPU build, so its Python files are laid over the compiled operators of the installed one.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[2]
_EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
INSTALLED, NEWER = RELEASES = [_EXTRAS[extra][0].partition("==")[2] for extra in ("cpu", "cuda")]


def on_gpu_path(release):
    """The beginning of a command."""
    paths = [Path(__file__).with_name("gpu_like"), *([] if release == INSTALLED else [_overlay(release)])]
    return ["env", "TRITON_INTERPRET=1", f"PYTHONPATH={os.pathsep.join(map(str, paths))}"]


def _overlay(release):
    folder = ROOT / "build" / f"vllm-{release}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            _install(release, folder)
            (folder / "ready").touch()
    return folder


def _install(release, folder):
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-config", "--no-deps"]
    options = ["--link-mode", "copy", "--compile-bytecode", "--python", sys.executable, "--target", folder]
    subprocess.run([*install, *options, f"vllm=={release}", "meteorjson"], check=True)
    for cuda in list((folder / "vllm").rglob("*.so")):
        cuda.unlink()
    for cpu in Path(find_spec("vllm").origin).parent.glob("_C*.so"):
        shutil.copy(cpu, folder / "vllm")
    metadata = folder / f"vllm-{release}.dist-info" / "METADATA"  # vLLM knows a CPU build by its version
    metadata.write_text(
        metadata.read_text().replace(f"\nVersion: {release}\n", f"\nVersion: {release}+cpu\n")
    )
