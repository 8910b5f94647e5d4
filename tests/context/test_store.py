import signal
import sqlite3
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmline.server.config import StoreSettings
from warmline.server.context.store import Store, StoreError, Text

DAY = 86400


class Clock:
    now = 1e9

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data" / "store.sqlite"


@pytest.fixture
def store(path, clock):
    return Store(path, StoreSettings(quota_mb=1, expiry_days=7), clock)


@settings(max_examples=40)
@given(body=st.text() | st.just("\ufeffa\r\n\0b\r"), source=st.text(max_size=20))
def test_any_text_reads_back_exactly_and_only_for_its_tenant(store, body, source):
    text = Text(body, source)
    store.put("one", [text])
    store.close()
    assert store.get("one", text.reference) == body
    assert store.get("two", text.reference) is None and not store.reached("two", [text.reference])


def test_a_text_lives_as_long_as_one_that_refers_to_it(store, clock):
    inner, other = Text("inner"), Text("other")
    outer = Text(f"see {inner.reference}", label=b"label")
    store.put("", [inner, other, outer])
    for _ in range(3):
        clock.now += 6.9 * DAY
        store.renew("", [store.last_labelled("", [b"label", b"unknown"])[1]])
    assert store.get("", inner.reference) == "inner" and store.get("", other.reference) is None
    clock.now += 7.2 * DAY
    assert store.last_labelled("", [b"label"]) == (0, "")


def test_a_full_quota_takes_nothing_and_evicts_nothing_until_texts_expire(store, clock):
    first, small, second = Text("a" * 700_000), Text("small"), Text("b" * 700_000)
    store.put("", [first])
    store.put("", [first])
    with pytest.raises(StoreError, match="quota of 1 MB"):
        store.put("", [small, second])
    assert store.get("", first.reference) and store.get("", small.reference) is None
    store.put("another", [second])
    clock.now += 8 * DAY
    store.put("", [second])
    assert store.get("", second.reference) == second.body


def test_the_file_is_made_when_needed_private_and_in_wal_mode(store, path):
    store.check()
    assert not path.parent.exists()
    store.put("", [Text("a")])
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
    assert sqlite3.connect(path).execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_a_later_format_or_another_kind_of_file_is_refused_and_left_alone(store, path):
    path.parent.mkdir()
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    for content, cause in ((path.read_bytes(), "has format 2"), (b"notes" * 99, "not a database")):
        path.write_bytes(content)
        with pytest.raises(StoreError, match=cause):
            store.check()
        assert path.read_bytes() == content


WRITER = """
import itertools, pathlib, resource, signal, sys
from warmline.server.config import StoreSettings
from warmline.server.context.store import Store, StoreError, Text

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
store = Store(pathlib.Path(sys.argv[1]), StoreSettings())
for number in itertools.count():
    try:
        store.put("", [Text(f"{number} {half} é\\r\\n" * 30_000) for half in "ab"])
    except StoreError as error:
        sys.exit(str(error))
    print(number, flush=True)
"""


def assert_whole_pairs(path, acknowledged):
    store = Store(path, StoreSettings())
    for number in range(acknowledged + 3):
        pair = [Text(f"{number} {half} é\r\n" * 30_000) for half in "ab"]
        found = [store.get("", text.reference) for text in pair]
        assert found == [text.body for text in pair] or (found == [None, None] and number >= acknowledged)
    assert sqlite3.connect(path).execute("PRAGMA integrity_check").fetchone() == ("ok",)
    store.put("", [Text("It goes on.")])


@pytest.mark.parametrize("writes", [1, 5, 11])
def test_a_kill_in_mid_write_loses_nothing_that_was_acknowledged(path, writes):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, path, str(1 << 30)], stdout=subprocess.PIPE
    ) as writer:
        for _ in range(writes):
            writer.stdout.readline()
        log = path.with_name("store.sqlite-wal")
        before = log.stat().st_mtime_ns
        while log.stat().st_mtime_ns == before and writer.poll() is None:
            pass
        writer.kill()
        acknowledged = writes + len(writer.stdout.readlines())
    assert writer.returncode == -signal.SIGKILL
    assert_whole_pairs(path, acknowledged)


def test_a_disk_that_takes_no_more_gives_an_error_and_keeps_the_rest(path):
    run = subprocess.run([sys.executable, "-c", WRITER, path, "2000000"], capture_output=True, text=True)
    assert run.stderr.startswith("the store failed: ") and run.stdout
    assert_whole_pairs(path, len(run.stdout.split()))


@pytest.mark.parametrize("byte", [b"X", b"\xff"])
def test_a_damaged_text_is_named_and_mended_by_the_same_text(store, path, byte):
    text = Text("The total is 1234.")
    store.put("", [text])
    store.close()
    path.write_bytes(path.read_bytes().replace(b"1234", byte + b"234"))
    with pytest.raises(StoreError, match=f"{text.reference} is damaged"):
        store.get("", text.reference)
    store.put("", [text])
    assert store.get("", text.reference) == text.body


def test_a_store_that_becomes_shared_keeps_its_texts_and_needs_no_shared_memory(store, path, clock):
    store.put("", [first := Text("first")])
    store.close()
    one, two = (Store(path, StoreSettings(shared=True), clock) for _ in range(2))
    one.put("", [second := Text("second")])
    assert [two.get("", text.reference) for text in (first, second)] == ["first", "second"]
    assert list(path.parent.iterdir()) == [path]
