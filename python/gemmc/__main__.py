"""The `gemmc` program."""

import signal
import sys

from . import _core


def main() -> int:
    # Python's own handler would not run until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return 0 if _core.run(["gemmc", *sys.argv[1:]]) else 1


if __name__ == "__main__":
    sys.exit(main())
