"""What the native module must be told about the interpreter that it runs in."""

import os
import sys


def use_packaged_nvrtc() -> None:
    """Points CUDA to NVIDIA's kernel compiler. The `cuda` extra brings it, and so does PyTorch for CUDA 13."""
    for folder in filter(os.path.isabs, sys.path):
        library = os.path.join(folder, "nvidia/cu13/lib/libnvrtc.so.13")
        if os.path.exists(library):
            os.environ.setdefault("TOKMILL_NVRTC", library)
            return


def launcher() -> list[str]:
    """The command line that starts `tokmill` in a child, such as a rank.

    A server starts one for each new grammar, so it imports the native module and nothing else.
    """
    script = (
        f"import sys; sys.path[:] = [{os.path.dirname(os.path.abspath(__file__))!a}]; import _native; "
        "sys.exit(not _native.run_command(['tokmill', *sys.argv[1:]], sys.orig_argv[:4]))"
    )
    return [sys.executable, "-S", "-c", script]
