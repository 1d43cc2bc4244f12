"""Shows a report in the terminal, and as one HTML file that loads nothing."""

from collections.abc import Sequence
from html import escape

from warpfit._core import tables
from warpfit._tools.optimize.report import FIGURES, OURS, Report

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; overflow-wrap: anywhere; }
h2 { font-size: 1.05rem; margin-top: 2rem; }
.verdict { font-size: 1.2rem; font-weight: 600; }
table { border-collapse: collapse; width: 100%; }
th, td { border-bottom: 1px solid #8884; padding: 0.25rem 0.5rem; text-align: left; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
svg { width: 100%; max-width: 48rem; font-size: 14px; fill: currentColor; }
rect { fill: #9aa3ad; }
rect.ours { fill: #1f8a70; }
"""
_CHARTS = {
    "seconds": "Time of a forward pass",
    "peak_bytes": "Peak memory",
    "joules": "Energy of a forward pass",
}
_LABEL, _BAR, _FIGURE, _LINE = 230, 420, 110, 28  # pixels


def show(report: Report) -> None:
    """Prints the report's tables, its remarks and its verdict."""
    heading = f"{report.source} on {report.device}, given {report.inputs}\n"
    tables.show(heading, *report.tables(), *report.remarks, report.verdict)


def as_html(report: Report) -> str:
    """Returns the same as a page, with charts."""
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>warpfit: {escape(report.source)}</title>\n<style>{_STYLE}</style>",
        f"<h1>{escape(report.source)}</h1>",
        f'<p class="verdict">{escape(report.verdict)}</p>',
        f"<p>{escape(f'On {report.device}, given {report.inputs}. {versions}.')}</p>",
        *(f"<p>{escape(line)}</p>" for line in report.remarks),
        *(_chart(report, figure, title) for figure, title in _CHARTS.items()),
        *map(_table, report.tables()),
        "</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _chart(report: Report, figure: str, title: str) -> str:
    values = {each.stack: getattr(each, figure) for each in report.measurements}
    values = {stack: value for stack, value in values.items() if value is not None}
    if not any(values.values()):
        return ""
    bars, (_, text) = [], FIGURES[figure]
    for line, (stack, value) in enumerate(values.items()):
        top, width = line * _LINE, max(_BAR * value / max(values.values()), 1)
        bars.append(
            f'<text y="{top + 16}">{escape(stack)}</text>'
            f'<rect class="{"ours" if stack == OURS else "peer"}" x="{_LABEL}" y="{top}" '
            f'width="{width:.1f}" height="22"/>'
            f'<text x="{_LABEL + width + 8:.1f}" y="{top + 16}">{text(value)}</text>'
        )
    frame = f'viewBox="0 0 {_LABEL + _BAR + _FIGURE} {len(bars) * _LINE}"'
    return f'<h2>{title}</h2>\n<svg role="img" aria-label="{title}" {frame}>{"".join(bars)}</svg>'


def _table(table: tables.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="number"' if name[0] == ">" else "" for name in table.columns)
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{escape(cell)}</{tag}>' for kind, cell in pairs)}</tr>"

    head = row("th", [name.lstrip(">") for name in table.columns])
    rows = "\n".join(row("td", cells) for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2>\n<table>\n{head}\n{rows}\n</table>"
