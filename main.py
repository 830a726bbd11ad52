"""Runs dct-flax from a checkout. The installed `dct-flax` command is the same code."""

import sys

from dct_flax.cli import main

if __name__ == "__main__":
    sys.exit(main())
