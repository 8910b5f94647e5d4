"""A hybrid model with random weights, blocks of 512 tokens, a small pool and both tiers."""

import pytest
from support.families import FAMILIES, hybrid

BLOCK, POOL = 512, 20
FLAGS = f"--block-size {BLOCK} --num-gpu-blocks-override {POOL} --kv-cache-memory-bytes 100000000".split()
FLAGS += "--max-model-len 6144 --max-num-seqs 8".split()


@pytest.fixture(scope="package")
def model():
    if not FAMILIES:
        pytest.skip("the outside data is not in ../shared")
    return hybrid()


@pytest.fixture(scope="package")
def client(start, model):
    more = "--prefix stable --allowed-media-domains 127.0.0.1 --kv-offloading-size 0.1 --kv-disk-size 0.5"
    with start(model, *FLAGS, *more.split()) as client:
        yield client
