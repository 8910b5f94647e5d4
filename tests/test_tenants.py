"""Files of keys, and whose a key is."""

import pytest

from warmline.server.config import load_config
from warmline.server.tenants import OPERATOR, Tenants, tenant_for

CONFIG = """
server.operator_keys_file = "operator.keys"
tenants.red.keys_file = "red.keys"
tenants.blue.keys_file = "blue.keys"
"""


@pytest.fixture
def make(tmp_path):
    def make(config=CONFIG, api_keys=(), **files):
        for name, data in ({"red": b"r1", "blue": b"b1", "operator": b"o1"} | files).items():
            (tmp_path / f"{name}.keys").write_bytes(data)
        (tmp_path / "warmline.toml").write_text(config)
        return Tenants(load_config(tmp_path / "warmline.toml"), api_keys)

    return make


def names(tenants, *keys):
    return [tenants.names.get(tenants.owner(key), tenants.owner(key)) for key in keys]


def settle(tenants):
    tenants.refresh()
    tenants.refresh()


@pytest.mark.parametrize(
    "data", [b"r1\nr2\n", b"\xef\xbb\xbfr1\r\n\r\nr2", b"# the team's\n  r1 \n\tr2\nr1\n\n", b"r1\rr2\r"]
)
def test_a_file_as_people_save_it(make, data):
    tenants = make(red=data, api_keys=["k"])
    assert names(tenants, "r1", "r2", "b1", "k", "o1") == ["red", "red", "blue", "key-1", OPERATOR]
    assert names(tenants, "", "R1", "#", "# the team's") == [""] * 4


def test_a_tenant_outlasts_its_keys(make, tmp_path):
    tenants = make()
    before = tenants.owner("r1")
    (tmp_path / "red.keys").write_text("r2")
    settle(tenants)
    assert (tenants.owner("r1"), tenants.owner("r2"), make(red=b"r3").owner("r3")) == ("", before, before)


def test_a_file_that_is_being_written_counts_for_nothing(make, tmp_path):
    tenants = make(red=b"r1\nsecret")
    for text in ("", "r1\ns", "r1\nsecret"):
        (tmp_path / "red.keys").write_text(text)
        tenants.refresh()
        assert names(tenants, "r1", "s", "secret") == ["red", "", "red"]


def test_a_later_fault_keeps_no_key_alive_and_costs_no_other(make, tmp_path):
    tenants = make(red=b"r1\nr2")
    (tmp_path / "red.keys").write_text("r2\ntwo words\nb1")
    (tmp_path / "operator.keys").unlink()
    settle(tenants)
    assert names(tenants, "r1", "r2", "b1", "o1") == ["", "red", "", ""]


def test_a_tenant_takes_over_the_data_of_an_api_key(make, monkeypatch):
    monkeypatch.setenv("OLD", "old")
    config = CONFIG + 'tenants.red.former_key_env = "OLD"'
    assert make(config).owner("r1") == tenant_for("old") and not make(config).owner("old")
    assert names(make(config, ["old"]), "old") == names(make(config, ["old"], red=b"old"), "old") == ["red"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"red": b"r1\nsecret word"}, r"red.keys, line 2: a key must be one word"),
        ({"red": "“secret”".encode()}, "line 1: a key must be one word of printable ASCII"),
        ({"red": "secret".encode("utf-16")}, "red.keys: it is not UTF-8"),
        ({"red": b"secret\n" * 200_000}, "larger than 1 MB"),
        ({"red": b"secret", "blue": b"\nsecret"}, "red.keys, line 1 and .*blue.keys, line 2 are one key"),
        ({"red": b"secret", "api_keys": ["secret"]}, "former_key_env"),
        ({"config": 'tenants.a.keys_file = "none"'}, "none: No such file"),
        ({"config": 'tenants."a b".keys_file = "red.keys"'}, "a name is"),
        ({"config": CONFIG + 'tenants.red.former_key_env = "UNSET"'}, "is not set"),
        ({"config": 'server.operator_keys_file = "operator.keys"'}, "needs tenants"),
    ],
)
def test_a_fault_at_the_start_is_named_and_quotes_no_key(make, given, cause):
    with pytest.raises(ValueError, match=cause) as error:
        make(**given)
    assert "secret" not in str(error.value)


def test_a_server_whose_files_are_empty_lets_nobody_in(make):
    assert make(red=b"", blue=b"", operator=b"").has_keys and not make("").has_keys
