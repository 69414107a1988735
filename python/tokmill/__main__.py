"""The `tokmill` command."""

import signal
import sys

from tokmill import _native
from tokmill._interpreter import launcher, use_packaged_nvrtc


def main() -> int:
    # Python's handler would only set a flag, which no Python code is there to read.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    use_packaged_nvrtc()
    return 0 if _native.run_command(["tokmill", *sys.argv[1:]], launcher()) else 1


if __name__ == "__main__":
    sys.exit(main())
