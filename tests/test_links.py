"""Links to media, on a server of the test's own. Other addresses are only classified."""

import pytest
from support.files import serving

pytestmark = pytest.mark.slow


@pytest.fixture
def web():
    with serving({"/a": b"image", "/again": "/a", "/loop": "/loop"}) as web:
        web.files["/away"] = f"http://localhost:{web.server_port}/a"
        yield web


def fetched(url, most=100, **settings):
    from vllm.exceptions import VLLMValidationError

    from warmline.server.engine.links import Links

    try:
        return Links(**settings).get_bytes(url, timeout=30, allow_redirects=True, max_bytes=most)
    except VLLMValidationError as error:
        return str(error)


def test_a_private_address_is_not_asked_unless_the_operator_allows_it(web):
    for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"):
        assert "private address" in fetched(f"http://{host}:{web.server_port}/a")
    assert not web.asked
    assert (
        fetched(f"{web.url}/again", private=True) == fetched(f"{web.url}/a", hosts=["127.0.0.1"]) == b"image"
    )


def test_each_redirect_is_checked_and_each_failure_is_named(web):
    assert "--allowed-media-domains" in fetched(f"{web.url}/away", hosts=["127.0.0.1"]) and web.asked == [
        "/away"
    ]
    for path, most, cause in [("/loop", 100, "302"), ("/none?key=secret", 100, "404"), ("/a", 2, "larger")]:
        assert cause in (problem := fetched(web.url + path, most, private=True)) and "secret" not in problem


def test_which_addresses_are_public():
    from warmline.server.engine.links import is_public

    private = "10.0.0.1 169.254.0.9 100.64.0.1 0.0.0.0 ::1 fe80::1 fd00::1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(is_public, private.split())) and all(map(is_public, ["1.2.3.4", "64:ff9b::102:304"]))
