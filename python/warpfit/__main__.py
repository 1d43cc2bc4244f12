"""Runs the `warpfit` command as `python -m warpfit`."""

import sys

from warpfit._tools.cli import main

sys.exit(main())
