"""What HTTP allows and common clients do, on a real socket."""

import gzip
import http.client
import json
import time
import zlib
from contextlib import closing

import pytest
import zstandard
from support.http import PATHS, body, gauge

pytestmark = pytest.mark.slow

DATA = json.dumps(body("chat", "Hello", tokens=1)).encode()
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer one"}
UPGRADE = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}


@pytest.fixture
def connection(client):
    with closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        yield connection


def post(connection, data=DATA, path=PATHS["chat"], headers=()):
    connection.request("POST", path, data, HEADERS | dict(headers))
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.parametrize(
    "way",
    [
        {"headers": UPGRADE},
        {"headers": UPGRADE, "data": [DATA[:9], DATA[9:]]},
        {"headers": {"Expect": "100-continue"}},
        {"headers": {"Content-Type": "Application/vnd.api+JSON; charset=UTF-8"}},
        {"headers": {"Content-Encoding": "gzip"}, "data": gzip.compress(DATA, mtime=0)},
        {"headers": {"Content-Encoding": "deflate"}, "data": zlib.compress(DATA)},
        {"headers": {"Content-Encoding": "zstd"}, "data": zstandard.compress(DATA)},
        *(
            {"path": path}
            for path in ("//v1/chat/completions", "/v1//chat/completions", "/v1/chat/completions/")
        ),
        {"path": "http://localhost/v1/chat/completions?api-version=1"},
    ],
)
def test_a_request_is_served_and_its_connection_can_be_used_again(connection, way):
    assert [post(connection, **way)[0], post(connection)[0]] == [200, 200]


def test_a_head_is_answered_with_no_body(connection):
    connection.request("HEAD", "/v1/models", headers=HEADERS)
    response = connection.getresponse()
    assert (response.status, response.read()) == (200, b"") and post(connection)[0] == 200


@pytest.mark.parametrize(
    ("coding", "data", "status"),
    [("br", DATA, 415), ("gzip", DATA, 400), ("zstd", zstandard.compress(b" " * (65 << 20)), 413)],
    ids=["unknown", "damaged", "huge"],
)
def test_a_body_that_does_not_unpack_is_refused(connection, coding, data, status):
    assert post(connection, data, headers={"Content-Encoding": coding})[0] == status


def test_a_connection_outlasts_a_wait_for_a_tool(connection):
    """vLLM's own limit is 5 s."""
    assert post(connection)[0] == 200
    time.sleep(7)
    assert post(connection)[0] == 200


@pytest.mark.parametrize("field", ["user", "safety_identifier", "request_id", "cache_salt", "model"])
def test_a_field_that_is_kept_has_a_limit(client, field):
    refused = client.post(PATHS["chat"], json=body("chat", "Hi") | {field: "x" * 1025})
    assert refused.status_code == 400 and f"{field}: it is over 1024" in refused.text


def test_only_an_operator_sees_the_tenants_in_the_metrics(client, connection):
    post(connection)
    for key in ("", "one"):
        assert (
            "tenant=" not in client.get("/metrics", headers={"authorization": f"Bearer {key}".strip()}).text
        )
    name = "warmline_output_tokens_total"
    assert gauge(client, name) >= gauge(client, name, tenant="key-1") > 0
