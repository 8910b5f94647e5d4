"""A platform plugin under which vLLM's CPU build chooses what it chooses on a GPU."""

from triton.backends import Backend, backends


def activate():
    # With no Triton backend called "cpu", vLLM does without Triton, and so without model runner V2.
    # The interpreter runs the kernels, so any backend's classes will do.
    backends["cpu"] = Backend(**vars(backends["nvidia"]))
    return "gpu_like_platform.GpuLikePlatform"
