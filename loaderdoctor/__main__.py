"""Runs the command line, in the supervisor or the watcher."""

import sys

from loaderdoctor.internals import standard_library


def main() -> int:
    standard_library.prefer()
    from loaderdoctor import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
