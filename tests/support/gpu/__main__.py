"""`python -m support.gpu train ...` runs reelfeed's command line on the device."""

import sys

from reelfeed.cli import main
from support import gpu

if __name__ == "__main__":
    sys.exit(gpu.missing_reason or main(sys.argv[1:]))
