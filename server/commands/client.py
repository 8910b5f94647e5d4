"""One workspace of a running server, over HTTP."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from warmline.server.names import checked_name
from warmline.server.turn import Json, RequestError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=os.environ.get("WARMLINE_URL", "http://127.0.0.1:8000"),
        help="the server (default: $WARMLINE_URL, or http://127.0.0.1:8000)",
    )
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"), help="default: $VLLM_API_KEY")


class Client:
    """A client of a running server. Its methods raise `RequestError` with the server's words."""

    def __init__(self, http: httpx.Client, name: str) -> None:
        self._http, self.name = http, checked_name(name)
        self._files = f"/v1/warmline/workspaces/{self.name}/files"

    def files(self) -> list[Json]:
        """Empty if the workspace doesn't exist yet."""
        names = [one["name"] for one in self._send("GET", "/v1/warmline/workspaces").json()["workspaces"]]
        return self._send("GET", self._files).json()["files"] if self.name in names else []

    def get(self, path: str) -> bytes:
        return self._send("GET", f"{self._files}/{quote(path)}").content

    def put(self, path: str, body: bytes) -> None:
        self._send("PUT", f"{self._files}/{quote(path)}", content=body)

    def chat(self, body: Json) -> Json:
        """The first choice of a reply in this workspace, with none of the server's tools in the prompt."""
        body = body | {"warmline": {"workspace": self.name, "context": {"enabled": False, "max_steps": 0}}}
        return dict(self._send("POST", "/v1/chat/completions", json=body).json()["choices"][0])

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        response = self._http.request(method, path, **options)
        if response.is_success:
            return response
        try:
            raise RequestError(response.json()["error"]["message"], status=response.status_code)
        except (ValueError, LookupError, TypeError):
            hint = ". Give a valid --api-key." if response.status_code == 401 else f": {response.text[:200]}"
            raise RequestError(f"the server answered {response.status_code}{hint}", status=500) from None


@contextmanager
def connected(args: argparse.Namespace, user: Sequence[str] = ()) -> Iterator[Client]:
    """Any error in the block ends the command with its cause."""
    headers = {"authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    url = args.url.rstrip("/").removesuffix("/v1")
    try:
        timeout = httpx.Timeout(None, connect=10)
        with httpx.Client(base_url=url, headers=headers, params={"user": user}, timeout=timeout) as http:
            yield Client(http, args.name)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SystemExit(f"warmline: {args.url}: {error}") from None
    except (RequestError, OSError) as error:
        raise SystemExit(f"warmline: {error}") from None
