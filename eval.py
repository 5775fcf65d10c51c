"""The same as `gshard-moe eval`."""

import sys

from gshard_moe.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
