"""Draw docs/steps.svg from the table of steps in docs/performance.md, so that each figure is written once."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \| ([\d,.]+) ms \| ([\d,.]+) ms \| ([\d.]+)x[^|]*\| \+(\d+)% \|", re.MULTILINE)
LEFT, WIDTH, PITCH, TOP = 190, 440, 24, 34
COLOURS = {"Compute alone": "#1f5f99", "The rest of Paceline's step": "#7fb5e3", "Accelerate's step": "#dddddd"}


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>'


def text(x, y, words, anchor="start"):
    return f'<text x="{x}" y="{y + 13}" text-anchor="{anchor}">{escape(words)}</text>'


def main():
    rows, parts = ROW.findall((DOCS / "performance.md").read_text()), []
    for x, (title, colour) in zip((LEFT, LEFT + 130, LEFT + 335), COLOURS.items(), strict=True):
        parts += bar(x, 6, 12, colour), text(x + 17, 6, title)
    for y, (name, _, _, speed_up, beyond) in zip(range(TOP, 10**4, PITCH), rows, strict=False):
        ours = WIDTH / float(speed_up)
        widths = (WIDTH, ours, ours / (1 + int(beyond) / 100))
        parts += (bar(LEFT, y, width, colour) for width, colour in zip(widths, reversed(COLOURS.values()), strict=True))
        parts += text(LEFT - 8, y, name, "end"), text(LEFT + WIDTH + 14, y, f"{speed_up}x")
    size = f'width="{LEFT + WIDTH + 64}" height="{TOP + PITCH * len(rows)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "steps.svg").write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
