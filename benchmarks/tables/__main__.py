"""Shows saved rows as tables, or publishes them."""

import argparse
from pathlib import Path

from benchmarks.rows import PUBLISHED, current, publish, read
from benchmarks.tables import chart, pages, show

parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
parser.add_argument("results", type=Path, nargs="?", default=PUBLISHED)
parser.add_argument(
    "--page",
    action="store_true",
    help="merge the rows into benchmarks/results/, and rewrite the manual's tables and chart",
)
arguments = parser.parse_args()
if not arguments.results.exists():
    parser.error(f"there is no file or folder {arguments.results}")
if arguments.page:
    publish(read(arguments.results))
    rows = read(PUBLISHED)
    for file, text in pages(rows).items():
        file.write_text(text)
    chart.FILE.write_text(chart.svg(rows))
else:
    show(current(read(arguments.results)))
