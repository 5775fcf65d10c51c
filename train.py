"""The same as `gshard-moe train`."""

import sys

from gshard_moe.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
