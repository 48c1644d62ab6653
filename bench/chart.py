"""Prints the README's table of ratios as a bar chart, in SVG."""

import math
import re
from pathlib import Path
from xml.sax.saxutils import escape

README = Path(__file__).parents[1] / "README.md"
WIDTH, ROW_HEIGHT, MARGIN = 760, 42, 12
AXIS_X, DECADE_WIDTH = 340, 160
TIMES = "\N{MULTIPLICATION SIGN}"

# The grey and the blue can be read on a light page and on a dark one.
TEXT, BAR = "#7d8590", "#2f81f7"


def read_rows() -> list[tuple[str, str, str]]:
    """Each is the work, the peer and the ratio."""
    return re.findall(rf"(?m)^\| (.*?) \| (.*?) \| ([\d.]+){TIMES} \|$", README.read_text())


def x_of(ratio: float) -> int:
    return round(AXIS_X + DECADE_WIDTH * math.log10(ratio))


def text(x: int, y: int, words: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words.replace("`", ""))}</text>'


def draw(rows: list[tuple[str, str, str]]) -> list[str]:
    bottom = MARGIN + ROW_HEIGHT * len(rows)
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 40}"'
        f' width="{WIDTH}" font-family="sans-serif" font-size="13" fill="{TEXT}">'
    ]
    for tick in (1, 10, 100):
        line = f"M{x_of(tick)} {MARGIN}V{bottom}"
        shapes.append(f'<path d="{line}" stroke="{TEXT}" stroke-opacity="0.4"/>')
        shapes.append(text(x_of(tick), bottom + 15, f"{tick}{TIMES}", 'text-anchor="middle"'))
    caption = "times as fast as the peer, on a logarithmic scale"
    shapes.append(text(x_of(10), bottom + 33, caption, 'text-anchor="middle" font-size="11"'))

    for number, (work, peer, ratio) in enumerate(rows):
        top, end = MARGIN + ROW_HEIGHT * number, x_of(float(ratio))
        shapes += [
            text(AXIS_X - 10, top + 17, work, 'text-anchor="end" font-weight="bold"'),
            text(AXIS_X - 10, top + 32, f"beside {peer}", 'text-anchor="end" font-size="11"'),
            f'<rect x="{AXIS_X}" y="{top + 9}" width="{end - AXIS_X}" height="22" fill="{BAR}"/>',
            text(end + 6, top + 25, f"{ratio}{TIMES}", 'font-weight="bold"'),
        ]
    return [*shapes, "</svg>"]


if __name__ == "__main__":
    print(*draw(read_rows()), sep="\n")
