"""The settings with which vLLM's offloading connector runs our tiers."""

from typing import Any


def connector_settings(ram_bytes: int, disk: dict[str, Any] | None = None) -> dict[str, Any]:
    """The arguments of vLLM's `KVTransferConfig`. `disk` has those of `DiskTier`."""
    tiers = [{"type": "DiskTier", "module_path": "warmline.scheduler.disk", **(disk or {})}]
    return {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "spec_name": "DiskSpec" if disk else "RamSpec",
            "spec_module_path": "warmline.scheduler.specs",
            "cpu_bytes_to_use": ram_bytes,
            "offload_prompt_only": False,  # a reply is in the next prompt
            "eviction_policy": "RamPolicy",
            "cache_policy_module_path": "warmline.scheduler.ram",
            **({"secondary_tiers": tiers} if disk else {}),
        },
    }
