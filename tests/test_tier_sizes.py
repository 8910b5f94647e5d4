"""How the tiers are sized, and when there are none."""

import logging
import os

import pytest

from warmline.server.config import DiskSettings

pytestmark = pytest.mark.slow

GIB = 1 << 30


@pytest.fixture
def choose(monkeypatch, tmp_path, caplog):
    """On a GPU's host. It returns the connector's settings, or else the log's last line."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from warmline.scheduler import versions
    from warmline.server.engine import tiers

    parser = versions.cli_args().make_arg_parser(FlexibleArgumentParser())
    monkeypatch.setattr(tiers, "logger", logging.getLogger("tiers"))
    monkeypatch.setattr(tiers, "_has_own_memory", lambda: True)
    monkeypatch.setattr(tiers.current_platform, "is_cpu", lambda: False)
    monkeypatch.setattr(tiers.current_platform, "get_device_name", lambda: "a card")
    caplog.set_level(logging.INFO, "tiers")

    def choose(flags="", free=200, cgroup=None, shm=1000, gpus=1, disk=0):
        host = tiers.Host(free * GIB, cgroup and cgroup * GIB, int(shm * GIB), gpus)
        monkeypatch.setattr(tiers.Host, "here", lambda: host)
        args = parser.parse_args(["--enable-prefix-caching", *flags.split()])
        tiers.add_tiers(args, DiskSettings(size_gib=disk), tmp_path, None, True)
        assert args.kv_offloading_size is None
        own = args.kv_transfer_config
        return own.kv_connector_extra_config if own else caplog.messages[-1]

    return choose


@pytest.mark.parametrize(
    ("host", "gib"),
    [
        ({}, 100),
        ({"cgroup": 64}, 32),
        ({"cgroup": 14}, 6),
        ({"shm": 41}, 40),
        ({"free": 2000}, 256),
        ({"free": 1600, "gpus": 8}, 100),
        ({"free": 1600, "gpus": 8, "flags": "--tensor-parallel-size 4"}, 400),
        ({"free": 1600, "gpus": 8, "flags": "--data-parallel-size 4"}, 100),
        ({"flags": "--kv-offloading-size 150"}, 150),
    ],
)
def test_the_ram_tier_takes_what_the_host_allows(choose, host, gib):
    assert choose(**host)["cpu_bytes_to_use"] == gib * GIB


@pytest.mark.parametrize(
    ("host", "reason"),
    [
        ({"shm": 0.0625}, "/dev/shm"),
        ({"cgroup": 10}, "cgroup"),
        ({"free": 9}, "free memory"),
        ({"flags": "--kv-offloading-size 0"}, "is 0"),
        ({"flags": "--enable-sleep-mode"}, "sleep mode"),
        ({"flags": "--no-enable-prefix-caching"}, "prefix caching"),
    ],
)
def test_with_no_room_or_no_use_it_is_off_and_says_why(choose, host, reason):
    assert reason in choose(**host)


def test_an_allocator_that_vllm_refuses_beside_a_connector_turns_it_off(choose, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert "expandable_segments" in choose()


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"flags": "--kv-offloading-size 50", "shm": 8}, "/dev/shm has 8.0 free"),
        ({"flags": "--kv-offloading-size 50", "cgroup": 32}, "memory has 32.0 free"),
        ({"flags": "--kv-offloading-size=-1"}, "not a size"),
        ({"flags": "--kv-offloading-size nan"}, "not a size"),
        ({"flags": "--kv-offloading-size 0", "disk": 1}, "--kv-disk-size needs a RAM tier"),
        ({"flags": "--kv-offloading-backend lmcache", "disk": 1}, "connector of your own"),
    ],
)
def test_a_tier_that_was_asked_for_and_cant_be_had_stops_the_start(choose, host, cause):
    with pytest.raises(SystemExit, match=cause):
        choose(**host)


def test_blocks_on_disk_go_by_every_flag_that_could_change_them(choose):
    def settings(flags):
        return choose(flags, disk=1)["secondary_tiers"][0]["settings"]

    others = ["--dtype half", "--kv-cache-dtype fp8", "--revision b", '--hf-overrides {"rope_theta":5}']
    assert len({settings(flags) for flags in ["", *others]}) == 5
    assert settings("") == settings("--port 9 --max-num-seqs 4 --kv-offloading-size 9")


def test_blocks_on_disk_go_by_the_weights(tmp_path):
    from warmline.scheduler.disk import _fingerprint

    model, file = [str(tmp_path), None, None, False], tmp_path / "model.safetensors"
    with pytest.raises(ValueError, match="aren't in files"):
        _fingerprint(model)
    found = []
    for weights, written in ((b"one", 1), (b"two", 1), (b"two", 2), (b"one", 1)):
        file.write_bytes(weights)
        os.utime(file, (written, written))
        found.append(_fingerprint(model))
    assert len(set(found)) == 3 and found[0] == found[-1]
