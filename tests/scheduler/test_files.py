"""The disk tier's folder."""

import os
import resource

import pytest

from warmline.scheduler.files import Files

DATA = bytes(range(250)) * 16  # with its checksum, one page


def test_the_least_recently_used_go_also_after_a_restart_with_less_room(tmp_path):
    files = Files(tmp_path, 3 * 4096)
    for name in "abcd":
        assert files.write("owner", name, DATA)
        files.touch("a")
    assert sorted(path.name for path in tmp_path.glob("0/*/*")) == ["a", "c", "d"]
    assert not files.write("owner", "huge", DATA * 4) and files.read("a") == DATA
    os.utime(tmp_path / "0/owner/c", (0, 0))
    files.close()
    assert sorted(Files(tmp_path, 2 * 4096).names()) == ["a", "d"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.with_name("b").read_bytes()),
        lambda path: path.unlink(),
    ],
)
def test_a_damaged_file_is_a_missing_one(tmp_path, damage):
    files = Files(tmp_path, 1 << 20)
    for name in "ab":
        files.write("owner", name, DATA)
    damage(tmp_path / "0/owner/a")
    assert files.read("a") is None and files.names() == ["b"] and files.used == 4096


def test_a_write_that_the_disk_refuses_leaves_nothing(tmp_path):
    files, limits = Files(tmp_path, 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        was_written = files.write("owner", "a", DATA)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not was_written and not list(tmp_path.glob("0/*")) and files.write("owner", "a", DATA)


def test_two_processes_get_a_folder_each_and_an_owners_files_go_alone(tmp_path):
    first, second = Files(tmp_path, 1 << 20), Files(tmp_path, 1 << 20)
    for owner in ("one", "two"):
        first.write(owner, f"{owner}'s", DATA)
    first.forget("one")
    assert not second.names() and [path.name for path in tmp_path.glob("*/*/*")] == ["two's"] == first.names()
