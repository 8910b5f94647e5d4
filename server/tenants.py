"""Who the tenants are, and which keys are theirs at this moment."""

import hashlib
import logging
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from warmline.server.config import Config

OPERATOR = "operator"  # in place of a tenant's id, for a key that sees figures and no prompt
POLL_S = 1.0
MAX_FILE_BYTES = 1 << 20

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_KEY = re.compile(r"[!-~]+")

logger = logging.getLogger("vllm.warmline")


def tenant_for(key: str) -> str:
    """The id of an `--api-key`'s tenant. Its cache salt and its stored data go by that."""
    return hashlib.sha256(f"warmline tenant {key}".encode()).hexdigest()


class Tenants:
    """All tenants, by id. A server with no keys has one, whose id is empty."""

    def __init__(self, config: Config, api_keys: Sequence[str] = ()) -> None:
        """Raises ValueError with the place of the first fault. No error quotes a key."""
        self._given = {tenant_for(key): tenant_for(key) for key in api_keys}
        self.names = {tenant: f"key-{number}" for number, tenant in enumerate(self._given, 1)}
        self._files: dict[str, Path] = {}
        self.trusted = set[str]()  # whose requests may name blocks to transfer
        for name, settings in config.tenants.items():
            tenant = _id_of(name, settings.former_key_env)
            if tenant in self._files:
                raise ValueError(f"tenants.{name} and tenants.{self.names[tenant]} take over the same key")
            if name in self.names.values():
                raise ValueError(f"tenants.{name}: that is the name of an --api-key's tenant")
            self.names[tenant], self._files[tenant] = name, settings.keys_file
            self.trusted |= {tenant} if settings.trust_kv_transfer else set()
        self.has_keys = bool(self.names)
        if config.server.operator_keys_file:
            if not self.has_keys:
                raise ValueError("server.operator_keys_file needs tenants: without keys, anyone sees all")
            self._files[OPERATOR] = config.server.operator_keys_file
        self.names = self.names or {"": "default"}
        self.trusted |= set(self.names) if config.server.trust_kv_transfer else set()
        self._seen = self._applied = self._read()
        self._owners, problems = self._parsed(self._applied)
        if problems:
            raise ValueError(problems[0])

    def owner(self, key: str) -> str:
        """A tenant's id, or `OPERATOR`. It is empty for a key that is nobody's."""
        return self._owners.get(tenant_for(key), "")

    def watch(self) -> None:
        def poll() -> None:
            while True:
                time.sleep(POLL_S)
                self.refresh()

        if self._files:
            threading.Thread(target=poll, name="keys", daemon=True).start()

    def refresh(self) -> None:
        """A change holds once it has been read twice, so a file that is half written counts for nothing."""
        seen, self._seen = self._seen, self._read()
        if seen == self._seen != self._applied:
            self._applied, (self._owners, problems) = seen, self._parsed(seen)
            logger.info("The files of keys have changed")
            for problem in problems:
                logger.warning("Keys are left out. %s", problem)

    def _read(self) -> dict[str, tuple[str, str]]:
        """Each file's text, or else why it has none."""
        return {tenant: _text_of(path) for tenant, path in self._files.items()}

    def _parsed(self, files: dict[str, tuple[str, str]]) -> tuple[dict[str, str], list[str]]:
        """Whatever is in doubt is no key, and the rest holds, so a fault never keeps a key alive."""
        claims = defaultdict[str, dict[str, str]](dict)  # by a key's hash: each claimant's place
        for hashed, tenant in self._given.items():
            claims[hashed][tenant] = "an --api-key (to keep its data, set former_key_env)"
        problems = [f"{self._files[tenant]}: {problem}" for tenant, (_, problem) in files.items() if problem]
        for tenant, (text, _) in files.items():
            for number, line in enumerate(map(str.strip, text.splitlines()), 1):
                place = f"{self._files[tenant]}, line {number}"
                if not line or line.startswith("#"):
                    continue
                if _KEY.fullmatch(line):
                    claims[tenant_for(line)][tenant] = place
                else:
                    problems.append(f"{place}: a key must be one word of printable ASCII")
        problems += [f"{' and '.join(one.values())} are one key" for one in claims.values() if len(one) > 1]
        return {hashed: next(iter(one)) for hashed, one in claims.items() if len(one) == 1}, problems


def _id_of(name: str, former_key_env: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"tenants.{name}: a name is 1 to 64 letters, digits, dots, hyphens or underscores")
    if not former_key_env:
        return hashlib.sha256(f"warmline named tenant {name}".encode()).hexdigest()
    if not (key := os.environ.get(former_key_env, "").strip()):
        raise ValueError(f"tenants.{name}.former_key_env: that variable is not set")
    return tenant_for(key)


def _text_of(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        return (
            ("", "it is larger than 1 MB") if len(data) > MAX_FILE_BYTES else (data.decode("utf-8-sig"), "")
        )
    except UnicodeDecodeError:
        return "", "it is not UTF-8 text"
    except OSError as error:
        return "", str(error.strerror)
