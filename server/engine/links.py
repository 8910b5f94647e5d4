"""Fetches the media behind a request's links, and never from the server's own network unless allowed."""

import base64
import ipaddress
import socket
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import httpx
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

from warmline.server.threads import on

MAX_IMAGE_BYTES = 48 << 20  # what fits in a request as a data URL
_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_THREADS = ThreadPoolExecutor(32)  # of their own, so that a slow host delays only other fetches
_trusted = cache(httpx.create_ssl_context)


@dataclass(frozen=True)
class Links:
    """The fetcher of links. It has the two methods that vLLM asks of its own `HTTPConnection`."""

    hosts: Collection[str] = ()  # of `--allowed-media-domains`: if there are any, only these, at any address
    private: bool = False  # any host may have a private address

    def install(self) -> None:
        """For the links that vLLM reads itself. It takes the place of the default, not of an operator's."""
        default = MEDIA_CONNECTOR_REGISTRY.name2class["http"]
        MEDIA_CONNECTOR_REGISTRY.name2class["http"] = partial(default, connection=self)

    async def as_data(self, url: str) -> str:
        """An image as a data URL. It is empty for what is no link."""
        if not url[:16].lstrip().lower().startswith("http"):
            return ""
        options = {"timeout": envs.VLLM_IMAGE_FETCH_TIMEOUT, "max_bytes": MAX_IMAGE_BYTES}
        data = await self.async_get_bytes(url, allow_redirects=envs.VLLM_MEDIA_URL_ALLOW_REDIRECTS, **options)
        return f"data:image/*;base64,{base64.b64encode(data).decode()}"

    async def async_get_bytes(self, url: str, **options: Any) -> bytes:
        return await on(_THREADS, partial(self.get_bytes, url, **options))

    def get_bytes(
        self,
        url: str,
        timeout: float | None,
        allow_redirects: bool,
        max_bytes: int | None = None,
        **more: Any,
    ) -> bytes:
        """vLLM 0.36 also gives a `request_budget`, for all of a request's links."""
        try:
            most = min(filter(None, [max_bytes, max(envs.VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB, 0) << 20, 1 << 32]))
            data = self._get(httpx.URL(url.strip()), timeout or 30, _REDIRECTS * allow_redirects, most)
            if budget := more.get("request_budget"):
                budget.charge(len(data))
            return data
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = str(error) or type(error).__name__
            raise VLLMValidationError(
                f"the link {url.partition('?')[0][:80]!r} was not read: {cause}"
            ) from None

    def _get(self, url: httpx.URL, seconds: float, redirects: int, most: int) -> bytes:
        deadline, data = time.monotonic() + 4 * seconds, bytearray()
        # A name could lead elsewhere when it is looked up again. Over TLS, the certificate rules that out.
        address = self._address(url)
        target = url.copy_with(host=address) if url.scheme == "http" else url
        headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "Warmline"}
        with httpx.stream("GET", target, headers=headers, timeout=seconds, verify=_trusted()) as response:
            if response.has_redirect_location and redirects:
                return self._get(url.join(response.headers["location"]), seconds, redirects - 1, most)
            if not response.is_success:
                raise ValueError(f"its server answered {response.status_code}")
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > most or time.monotonic() > deadline:
                    raise ValueError(f"it is larger than {most >> 20} MB, or takes over {4 * seconds:g} s")
        return bytes(data)

    def _address(self, url: httpx.URL) -> str:
        if self.hosts and url.host not in self.hosts:
            raise ValueError(f"{url.host[:80]!r} is not among the --allowed-media-domains")
        found = sorted(
            socket.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM), key=lambda one: one[0]
        )
        addresses = [str(one[4][0]) for one in found]
        if not (self.hosts or self.private or all(map(is_public, addresses))):
            raise ValueError(
                f"{url.host[:80]!r} has a private address. The operator can allow it, with "
                "--allowed-media-domains or server.private_media"
            )
        return addresses[0]


def is_public(text: str) -> bool:
    """An IPv6 address can stand for an IPv4 one."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        inner = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = inner or address.ipv4_mapped or address.sixtofour or address
    return address.is_global
