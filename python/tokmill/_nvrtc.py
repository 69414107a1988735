"""Tells the CUDA platform where this interpreter has NVIDIA's kernel compiler."""

import os
import sys


def use_packaged_nvrtc() -> None:
    """The `cuda` extra brings it, and so does PyTorch for CUDA 13."""
    for folder in filter(os.path.isabs, sys.path):
        library = os.path.join(folder, "nvidia/cu13/lib/libnvrtc.so.13")
        if os.path.exists(library):
            os.environ.setdefault("TOKMILL_NVRTC", library)
            return
