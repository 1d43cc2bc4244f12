"""Shows saved rows as tables, or publishes them."""

import argparse
from pathlib import Path

from benchmarks.rows import PUBLISHED, current, publish, read
from benchmarks.tables import PAGE, chart, refreshed, show

parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
parser.add_argument("results", type=Path, nargs="?", default=PUBLISHED)
parser.add_argument(
    "--page",
    action="store_true",
    help="merge the rows into benchmarks/results/, and rewrite docs/benchmarks.md and the chart",
)
arguments = parser.parse_args()
if not arguments.results.exists():
    parser.error(f"there is no file or folder {arguments.results}")
if arguments.page:
    publish(read(arguments.results))
    rows = read(PUBLISHED)
    PAGE.write_text(refreshed(PAGE.read_text(), rows))
    chart.FILE.write_text(chart.svg(rows))
else:
    show(current(read(arguments.results)))
