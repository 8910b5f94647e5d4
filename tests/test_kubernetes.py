"""The manifests against Kubernetes' schemas and each other, and the Compose file."""

import os
import subprocess
from pathlib import PurePath

import kubernetes_validate
import pytest
import yaml
from support.router import FOLDER

from warmline.server.config import load_config

KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
OBJECTS = {
    (one["kind"], one["metadata"]["name"]): one
    for file in KUSTOMIZATION["resources"]
    for one in yaml.safe_load_all((FOLDER / file).read_text())
}
PODS = [one["spec"]["template"] for one in OBJECTS.values() if "template" in one["spec"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTS, ids="/".join)
def test_an_object_meets_its_schema_and_has_no_unknown_field(name):
    assert kubernetes_validate.validate(OBJECTS[name], "1.33", strict=True)


def test_the_objects_fit_together():
    for one in OBJECTS.values():
        if selector := one["spec"].get("selector"):
            named = [{"statefulset.kubernetes.io/pod-name": f"router-{number}"} for number in range(2)]
            assert selector.get("matchLabels", selector) in [
                *named,
                *(pod["metadata"]["labels"] for pod in PODS),
            ]
    maps = {one["name"]: one["files"] for one in KUSTOMIZATION["configMapGenerator"]}
    for volume in (volume for pod in PODS for volume in pod["spec"]["volumes"]):
        if "configMap" in volume:
            assert all((FOLDER / file).exists() for file in maps[volume["configMap"]["name"]])
        if claim := volume.get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in OBJECTS

    replicas, config = OBJECTS["StatefulSet", "warmline"]["spec"], load_config(FOLDER / "warmline.toml")
    pod = replicas["template"]["spec"]
    args, mounts = (
        pod["containers"][0]["args"],
        {one["mountPath"] for one in pod["containers"][0]["volumeMounts"]},
    )
    files = [
        args[args.index("--config") + 1],
        config.server.operator_keys_file,
        config.tenants["team"].keys_file,
    ]
    assert {str(PurePath(file).parent) for file in files} <= mounts and config.store.shared
    assert int(args[args.index("--shutdown-timeout") + 1]) + 10 < pod["terminationGracePeriodSeconds"]
    assert (FOLDER / "haproxy.cfg").read_text().count('"warmline-') >= replicas["replicas"]


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_compose_gives_each_gpu_a_replica_that_the_router_knows_and_its_share_of_the_ram(gpus, tmp_path):
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    router = services.pop("router")
    started = [one for one in services.values() if str(gpus) in one.get("profiles", [str(gpus)])]
    devices = [one["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for one in started]
    assert devices == [[str(number)] for number in range(gpus)]
    config = (FOLDER / "haproxy.cfg").read_text().replace("${REPLICAS}", router["environment"]["REPLICAS"])
    assert all(f'"{one["networks"]["default"]["aliases"][0]}:8000"' in config for one in started)

    (tmp_path / "warmline").symlink_to("/bin/echo")
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "MODEL": "m", "GPUS": str(gpus), "RAM_TIER_GIB": "200"}
    command = [*started[-1]["entrypoint"], started[-1]["command"][0].replace("$$", "$")]
    flags = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout.split()
    assert flags[:2] == ["serve", "m"] and flags[-2:] == ["--kv-offloading-size", str(200 // gpus)]
