"""The `ruda` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from ruda.record import RecorderError, load_any
from ruda.record.listing import lines, printable
from ruda.record.loading import format_of


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ruda")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "list and verify a ruda, Burn or safetensors file"
    commands.add_parser("inspect", help=about, description=about).add_argument("file")
    about = "compare ops and training on a device with NumPy, and print the versions"
    check = commands.add_parser("check", help=about, description=about)
    check.add_argument("--backend", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "check":
            from ruda.check.command import run  # which imports most of ruda

            return run(options.backend)
        _inspect(options.file)
    except KeyboardInterrupt:
        return 130
    except RecorderError as error:
        print(f"ruda: {printable(str(error))}", file=sys.stderr)
        return 1
    except OSError as error:
        # Python would try to flush the rest again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if options.command == "check":
            print(f"ruda check: not finished, since it cannot write: {error}", file=sys.stderr)
            return 1
        if not isinstance(error, BrokenPipeError):  # which means that `head` has read enough
            print(f"ruda: cannot write the listing: {error.strerror}", file=sys.stderr)
            return 1
    return 0


def _inspect(path: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* does not state its layout")  # a listing needs none
        found, tree = format_of(path), load_any(path)
    for line in lines(tree):
        print(line)
    checked = "all checksums match" if found == "ruda" else "well formed; no tensor has a checksum"
    print(f"{printable(path)}: {found} format, {checked}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
