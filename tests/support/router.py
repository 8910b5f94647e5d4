"""HAProxy with the docs' own config, on loopback."""

import os
import re
import shutil
import socket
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
def routing(urls, folder, **variables):
    """Its client has `weights()`: each replica's, as the router has last heard it, or None if it is down."""
    address, state = f"127.0.0.1:{free_port()}", folder / "state"
    text = (FOLDER / "haproxy.cfg").read_text().replace("bind :8000", f"bind {address}")
    text = text.replace("\nglobal\n", f"\nglobal\n    stats socket {state}\n")
    for number, url in enumerate(urls):
        own = f"{url.removeprefix('http://')} agent-port {url.rpartition(':')[2]}"
        text = text.replace(f'"warmline-{number}.${{REPLICAS}}:8000"', own)
    text = re.sub(r'    server .*"warmline-.*\n', "", text)
    (folder / "haproxy.cfg").write_text(text)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/router-health").is_success

    def ask(command):
        with socket.socket(socket.AF_UNIX) as own:
            own.connect(str(state))
            own.sendall(f"{command}\n".encode())
            return own.makefile().read()

    def weights():
        rows = [line.split(",") for line in ask("show stat").splitlines() if re.match(r"replicas,r\d", line)]
        return [None if row[17].startswith("DOWN") else int(row[18]) for row in rows]

    command = [haproxy(), "-db", "-dW", "-f", folder / "haproxy.cfg"]
    with (
        subprocess.Popen(command, env=os.environ | variables) as process,
        httpx.Client(base_url=f"http://{address}", timeout=600) as client,
    ):
        try:
            eventually(is_up)
            client.weights, client.ask = weights, ask
            yield client
        finally:
            process.terminate()
