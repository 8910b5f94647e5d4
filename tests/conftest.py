"""Fixtures import what they need themselves, so that the kernels' tests run with torch and Triton alone."""

import gc
from importlib.util import find_spec
from pathlib import Path

import pytest

gc.set_threshold(100_000)  # with torch and vLLM loaded, collecting takes much of a run

if find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    # It also draws the constants of whichever modules are loaded, so a seed alone doesn't fix the examples.
    assert providers.is_local_module_file
    providers.is_local_module_file = lambda path: False
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data is not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from support.models import GRANITE, load_tokenizer

    return load_tokenizer(GRANITE)


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    from warmline.kernels.vocabulary import Vocabulary

    return Vocabulary.from_tokenizer(tokenizer, len(tokenizer))


@pytest.fixture(scope="session")
def random_model(tmp_path_factory, tokenizer):
    """One layer with granite's tokenizer, for `--load-format dummy`: a real engine that is fast."""
    from warmline.benchmarks.front import save_tiny_model

    save_tiny_model(folder := tmp_path_factory.mktemp("random-model"), tokenizer)
    return str(folder)
