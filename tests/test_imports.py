"""The layers of docs/architecture.md. An import counts wherever it stands, as do the imports behind it."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for folder in ("server", "scheduler", "kernels", "benchmarks")
    for file in (ROOT / folder).rglob("*.py")
}
# Lowest first. A package may import those before it in this list.
LAYERS = [
    "kernels",
    "scheduler",
    "server",  # its loose files: values
    *(f"server.{name}" for name in "masking rendering planner context inspector backends".split()),
    *(f"server.{name}" for name in "measuring serving api engine".split()),
    "benchmarks",
    "server.commands",
    "server.cli",
]
ADAPTERS = {
    *(f"scheduler.{name}" for name in "adapter gate masks pacing processor queue states versions".split()),
    *(f"scheduler.{name}" for name in "cache copies disk loops host_runtime ram specs tier".split()),
    *(f"benchmarks.{name}" for name in "scheduler simulator tiers weightless".split()),
}
HTTP = {"fastapi", "starlette", "httpx"}


def package(module):
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


@cache
def imports(module):
    """Our modules by their short names, and others by their top level."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name.removeprefix("warmline.") in FILES else node.module for name in inner}
    return {name[9:] if name.startswith("warmline.") else name.partition(".")[0] for name in found}


def reached(module):
    found = [module]
    for name in found:
        found += imports(name) - set(found) if name in FILES else ()
    return set(found)


def test_packages_import_only_from_lower_layers():
    upward = [
        (module, name)
        for module in FILES
        for name in imports(module) & FILES.keys()
        if LAYERS.index(package(name)) > LAYERS.index(package(module))
    ]
    assert upward == []


def test_no_modules_or_folders_import_each_other():
    """A cycle raises an error that names it."""
    own = {module: imports(module) & FILES.keys() for module in FILES}
    folders = {FILES[module].parent: set() for module in FILES}
    for module, names in own.items():
        if module != "server.cli":
            folders[FILES[module].parent] |= {FILES[name].parent for name in names} - {FILES[module].parent}
    for graph in (own, folders):
        assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_only_the_engine_and_the_adapters_lead_to_vllm():
    callers = ("server.engine", "server.cli", "server.commands", "benchmarks")  # when they run, not before
    leading = {module for module in FILES if "vllm" in reached(module) and package(module) not in callers}
    direct = {module for module in FILES if "vllm" in imports(module) and package(module) != "server.engine"}
    assert leading | direct == ADAPTERS


def test_policy_leads_to_no_http():
    policy = (
        "kernels",
        "scheduler",
        "server",
        "server.masking",
        "server.rendering",
        "server.planner",
        "server.context",
    )
    assert [module for module in FILES if package(module) in policy and reached(module) & HTTP] == []


@pytest.mark.slow
def test_all_else_really_imports_without_vllm():
    names = [name for name in FILES if name not in ADAPTERS and package(name) != "server.engine"]
    for extends_the_simulator in ("benchmarks.capacity", "benchmarks.measured_run"):
        names.remove(extends_the_simulator)
    code = f"import sys; sys.modules['vllm'] = None; [__import__('warmline.' + name) for name in {names}]"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
