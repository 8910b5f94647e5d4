"""What each folder may import, as docs/architecture.md has it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HTTP = ("fastapi", "starlette", "httpx", "warmline.server.api")
ENGINE = ("vllm", "warmline.server.engine", "warmline.scheduler")
TOOLS = ("warmline.benchmarks", "warmline.server.commands")
FORBIDDEN = {
    "server/*.py": ("vllm", *TOOLS),
    "server/api/*.py": ("vllm", "warmline.scheduler", "warmline.kernels", *TOOLS),
    "server/planner/*.py": (*HTTP, *ENGINE, *TOOLS),
    "server/masking/*.py": (*HTTP, *ENGINE, *TOOLS),
    "server/context/**/*.py": (*HTTP, *ENGINE, *TOOLS),
    "server/inspector/*.py": (*HTTP, *ENGINE, *TOOLS),
    "server/engine/*.py": TOOLS,
    "server/commands/*.py": ("vllm",),
    "scheduler/*.py": ("vllm", "warmline.server", "warmline.benchmarks"),
    "kernels/*.py": ("vllm", "warmline.server", "warmline.scheduler", "warmline.benchmarks"),
    "benchmarks/*.py": ("vllm", "warmline.server", "warmline.kernels"),
}
MAY_IMPORT_VLLM = {
    "scheduler": {"adapter", "gate", "masks", "processor", "queue", "retention", "versions"},
    "benchmarks": {"cpu_tier", "scheduler", "simulator", "weightless"},  # they run vLLM's scheduler
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("pattern", FORBIDDEN)
def test_a_folder_imports_only_what_it_may(pattern):
    files = list(ROOT.glob(pattern))
    found = [
        (file.name, name)
        for file in files
        for name in imports(file)
        for banned in FORBIDDEN[pattern]
        if f"{name}.".startswith(f"{banned}.")
        and not (banned == "vllm" and file.stem in MAY_IMPORT_VLLM.get(file.parent.name, ()))
    ]
    assert files and found == []
