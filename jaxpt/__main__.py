"""Where the `jaxpt` command, or `python -m jaxpt`, starts."""

import os
import sys

# On a CPU, XLA maps a new workspace for every step, and faulting it in by small pages is slow.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def main() -> None:
    trains_on_linux = sys.argv[1:2] == ["train"] and sys.platform == "linux"
    if trains_on_linux and "GLIBC_TUNABLES" not in os.environ:  # glibc reads it only at the start.
        os.execve(sys.executable, sys.orig_argv, os.environ | HUGE_PAGES)

    from jaxpt import cli

    cli.main()


if __name__ == "__main__":
    main()
