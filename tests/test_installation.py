"""What a GPU needs is checked before the model is loaded."""

from types import SimpleNamespace

import pytest

from warmline.server.engine import installation


@pytest.mark.parametrize(
    ("torch", "compiler", "said"),
    [
        ("2.13.0", "gcc", "needs torch 2.14.0"),
        ("2.14.0+cu130", "", "C compiler"),
        ("2.14.0", "gcc", "headers"),
    ],
)
def test_each_lack_is_named(monkeypatch, tmp_path, torch, compiler, said):
    vllm = SimpleNamespace(requires=["torchvision==0.29.2", "torch==2.14.0"])
    monkeypatch.setattr(installation, "distributions", lambda name: [vllm])
    monkeypatch.setattr(installation, "version", lambda name: torch)
    monkeypatch.setattr(installation.sysconfig, "get_config_var", lambda name: tmp_path)
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert said in installation.gpu_problem()
