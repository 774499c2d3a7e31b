"""Runs an unchanged tinygrad program on Tinsmith, or any other script.

usage: python -m tinsmith [--fallbacks] script.py [arguments]
       python -m tinsmith [--fallbacks] -m module [arguments]

With --fallbacks, the ATen ops that ran in PyTorch and not in Tinsmith are listed at the end.
"""

import os
import runpy
import sys

from . import compat  # noqa: F401


def list_fallbacks() -> None:
    from .aten.fallback import fallback_counts  # which imports PyTorch

    print(f"tinsmith: {fallback_counts.total()} calls of {len(fallback_counts)} ops ran in PyTorch", file=sys.stderr)
    for name, count in fallback_counts.most_common():
        print(f"{count:10}  {name}", file=sys.stderr)


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--fallbacks"]:
        try:
            main(arguments[1:])
        finally:
            list_fallbacks()
    elif arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
    elif len(arguments) > 1 and arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif not arguments or arguments[0].startswith("-"):
        sys.exit(__doc__)
    elif not os.path.exists(arguments[0]):
        sys.exit(f"tinsmith: there is no file {arguments[0]}")
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


main(sys.argv[1:])
