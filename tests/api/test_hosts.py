import socket

import pytest

from warmline.server.api.hosts import Hosts

HOSTS = Hosts(["Gpu.Example", "*.corp.example", "http://a.example:8000,b.example"])


@pytest.mark.parametrize(
    "host",
    [
        *"localhost LOCALHOST.:8000 app.localhost 127.0.0.1:8000 10.1.2.3 [::1]:8000".split(),
        *"host.docker.internal:80 gpu.example:443 one.corp.example a.example b.example".split(),
        *("", f"{socket.gethostname()}:8000"),
    ],
)
def test_addresses_and_known_names_are_served(host):
    assert HOSTS.allow(host)


@pytest.mark.parametrize(
    "host", "foreign.example localhost.foreign.example 127.0.0.1.foreign.example xgpu.example [ :80 *".split()
)
def test_other_names_are_not(host):
    assert not HOSTS.allow(host)
