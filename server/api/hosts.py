"""The names by which a server with no keys may be addressed.

A web page can point its own name at 127.0.0.1, and the browser then lets it read the replies. It can't
change the `Host` that is sent, and no page's owner can point these names anywhere.
"""

import ipaddress
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_LOCAL = (
    "localhost",
    "*.localhost",
    "localhost.localdomain",
    "host.docker.internal",
    "host.containers.internal",
)


class Hosts:
    """Addresses, this machine's own names, and the operator's, which may be patterns such as `*.corp`."""

    def __init__(self, allowed: Iterable[str]) -> None:
        own = socket.gethostname()
        short = own.partition(".")[0]
        names = (*_LOCAL, own, short, f"{short}.local", socket.getfqdn(), *allowed)
        self._patterns = {_name(one.rpartition("://")[2]) for given in names for one in given.split(",")} - {
            ""
        }

    def allow(self, host: str) -> bool:
        """Takes the header. A browser always sends one."""
        try:
            return not host or bool(ipaddress.ip_address(_name(host)))
        except ValueError:
            return any(fnmatchcase(_name(host), pattern) for pattern in self._patterns)


def _name(host: str) -> str:
    """In lower case, with no port and no last dot."""
    try:
        return (urlsplit(f"//{host.strip()}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
