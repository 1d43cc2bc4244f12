import sys

from warpfit._tools.cli import main

sys.exit(main())
