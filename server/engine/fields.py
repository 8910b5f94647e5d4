"""The fields that a client hands to vLLM, kept to its own tenant."""

import hashlib
from typing import Any

from warmline.server.shapes import without
from warmline.server.turn import Json, RequestError

MAX_CHOICES = 128

# A connector's parameters name blocks in other engines, whoever's they are.
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")


def confined(body: Json, tenant: str, is_trusted: bool = False, weights: str = "") -> Json:
    """A client's `cache_salt` can divide its tenant's cache, and never leave it.

    `weights` is the hash of an adapter. vLLM keys its blocks by name and path, which new weights may keep.
    """
    body = dict(body)
    if not isinstance(salt := body.get("cache_salt"), str | None):
        raise RequestError("cache_salt: it must be a string", "cache_salt")
    if not isinstance(choices := body.get("n"), int | None) or (choices or 1) > MAX_CHOICES:
        raise RequestError(f"n: it must be a whole number of at most {MAX_CHOICES}", "n")
    if isinstance(extra := body.get("vllm_xargs"), dict):  # vLLM merges the two kinds
        body["vllm_xargs"] = without(extra, *_TRANSFERS)
    if isinstance(transfer := body.get("kv_transfer_params"), dict):  # a planned prompt travels there
        body["kv_transfer_params"] = without(transfer, "prompt_token_ids", "prompt_features")
    if tenant or weights:
        body["cache_salt"] = _own(weights + tenant, salt or "")
    return without(body, *_TRANSFERS) if tenant and not is_trusted else body


def confined_part(part: Json, tenant: str) -> Json:
    """vLLM finds a cached image by the `uuid` that a client gives it, whatever the salt."""
    return part | {"uuid": _own(tenant, part["uuid"])} if tenant and part.get("uuid") is not None else part


def _own(tenant: str, name: Any) -> str:
    return hashlib.sha256(f"{tenant}{name}".encode()).hexdigest()
