"""HAProxy with the docs' own config, on loopback."""

import re
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from support.http import eventually

from warmline.benchmarks.servers import free_port

FOLDER = Path(__file__).parents[2] / "docs" / "kubernetes"


def haproxy():
    return shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin") or pytest.skip("no haproxy")


@contextmanager
def routing(urls, folder):
    address, rest = f"127.0.0.1:{free_port()}", iter(urls)
    text = (FOLDER / "haproxy.cfg").read_text().replace("bind :8000", f"bind {address}")
    text = re.sub(r'"warmline-\d.*"', lambda _: next(rest).removeprefix("http://"), text)
    (folder / "haproxy.cfg").write_text(text)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/router-health").is_success

    with (
        subprocess.Popen([haproxy(), "-db", "-dW", "-f", folder / "haproxy.cfg"]) as process,
        httpx.Client(base_url=f"http://{address}", timeout=600) as client,
    ):
        try:
            eventually(is_up)
            yield client
        finally:
            process.terminate()
