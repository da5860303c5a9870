"""The summary as a bar chart: one SVG file with no script, font or link."""

import textwrap
from xml.etree import ElementTree

from reelfeed.tools.sweep.summary import Summary, format_figure

_PANELS = {
    "samples_per_second": "Samples per second",
    "tflops_per_second": "TFLOP/s per device",
    "peak_memory_gb": "Peak memory, GB",
}
# In pixels. The font has a fixed width, so that the layout needs no measuring.
_FONT_SIZE, _CHARACTER_WIDTH, _ROW_HEIGHT, _MARGIN = 13, 8, 24, 24
_PANEL_WIDTH, _LONGEST_BAR, _BAR_HEIGHT = 260, 190, 14
_LONGEST_LABEL = 40  # characters
_INK, _FAINT, _STRIPE, _BAR, _ALARM = "#1f2328", "#59636e", "#f3f5f7", "#2f6fb3", "#b3261e"
_NO_BARS = {
    "oom": "out of memory",
    "oom-skipped": "skipped: a smaller run was out of memory",
    "nan": "failed: the loss is not finite",
    "empty": "failed: no step was measured",
    "error": "failed: see its log",
    "not-run": "not run",
}


def draw_chart(summary: Summary) -> bytes:
    header, rows = summary.labels()
    labels = [[_shorten(cell) for cell in row] for row in (header, *rows)]
    lefts = [_MARGIN]
    for column in zip(*labels, strict=True):
        lefts.append(lefts[-1] + (max(map(len, column)) + 2) * _CHARACTER_WIDTH)
    *label_lefts, bars_left = lefts
    panels = summary.measured(_PANELS)
    width = bars_left + max(len(panels), 2) * _PANEL_WIDTH + _MARGIN
    line_length = (width - 2 * _MARGIN) // _CHARACTER_WIDTH
    notes = [line for note in summary.shared() for line in textwrap.wrap(note, line_length)]
    height = _top_of(len(labels) + 1 + len(notes)) + _MARGIN

    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= {"viewBox": f"0 0 {width} {height}", "width": str(width), "height": str(height)}
    svg.attrib |= {"font-family": "monospace", "font-size": str(_FONT_SIZE), "role": "img"}
    ElementTree.SubElement(svg, "title").text = f"Training sweep: {summary.counts()}"
    _box(svg, 0, 0, width, height, "white")
    for row, cells in enumerate(labels):
        if row % 2:
            _box(svg, _MARGIN / 2, _top_of(row), width - _MARGIN, _ROW_HEIGHT, _STRIPE)
        for left, cell in zip(label_lefts, cells, strict=True):
            _text(svg, left, row, cell, is_bold=row == 0)
    for index, name in enumerate(panels):
        _draw_panel(svg, summary, name, bars_left + index * _PANEL_WIDTH)
    for row, outcome in enumerate(summary.outcomes, 1):
        if outcome.status != "success":
            _text(svg, bars_left, row, _NO_BARS[outcome.status], _ALARM if outcome.is_failure else _FAINT)
    for row, note in enumerate(notes, len(labels) + 1):
        _text(svg, _MARGIN, row, note, _FAINT)
    return bytes(ElementTree.tostring(svg, encoding="utf-8", xml_declaration=True))


def _draw_panel(svg: ElementTree.Element, summary: Summary, name: str, left: int) -> None:
    _text(svg, left, 0, _PANELS[name], is_bold=True)
    largest = max(outcome.figures.get(name) or 0 for outcome in summary.outcomes)
    for row, outcome in enumerate(summary.outcomes, 1):
        if value := outcome.figures.get(name):
            length = _LONGEST_BAR * value / largest
            _box(svg, left, _top_of(row) + (_ROW_HEIGHT - _BAR_HEIGHT) / 2, length, _BAR_HEIGHT, _BAR)
            _text(svg, left + length + _CHARACTER_WIDTH, row, format_figure(outcome, name))


def _top_of(row: int) -> int:
    return _MARGIN + row * _ROW_HEIGHT


def _shorten(label: str) -> str:
    """Keeps the end, where paths differ."""
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]


def _box(svg: ElementTree.Element, x: float, y: float, width: float, height: float, colour: str) -> None:
    sizes = {"x": x, "y": y, "width": width, "height": height}
    ElementTree.SubElement(svg, "rect", {name: f"{size:.1f}" for name, size in sizes.items()}, fill=colour)


def _text(
    svg: ElementTree.Element, x: float, row: int, text: str, colour: str = _INK, is_bold: bool = False
) -> None:
    baseline = _top_of(row) + _ROW_HEIGHT / 2 + _FONT_SIZE / 3
    element = ElementTree.SubElement(svg, "text", x=f"{x:.1f}", y=f"{baseline:.1f}", fill=colour)
    if is_bold:
        element.set("font-weight", "bold")
    # ElementTree escapes markup, but XML has no way at all to hold a control character.
    element.text = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
