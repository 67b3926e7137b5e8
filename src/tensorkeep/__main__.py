"""`python -m tensorkeep`."""

import sys

from tensorkeep.cli import main

if __name__ == "__main__":
    sys.exit(main())
