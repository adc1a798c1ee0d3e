"""`python train.py [overrides]`, the same as `moe train [overrides]`."""

import sys

from moe.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
