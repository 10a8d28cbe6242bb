"""The `vmmpool` command, which is a compiled program in this package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the program of `vmmpool run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).with_name("vmmpool")
    try:
        os.execv(program, ["vmmpool", *sys.argv[1:]])
    except OSError as error:
        print(f"vmmpool: cannot run {program}: {error.strerror}: install vmmpool again", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
