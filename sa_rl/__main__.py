"""`python -m sa_rl` is `sa-rl`."""

import sys

from sa_rl.cli import main

if __name__ == "__main__":
    sys.exit(main())
