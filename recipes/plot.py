"""Draws `docs/performance.svg` from the rows of `docs/performance.md` that have a target: `python -m recipes.plot`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `([\w-]+)` \|[^|]+\|[^|]+\| ([\d.]+) \|[^|]+\| ([≤≥]) ([\d.]+)", re.MULTILINE)
MET, MISSED = "#2a7ab0", "#d9822b"
LEFT, UNIT, LINE = 150, 100, 26


def plot(table: str) -> str:
    rows = ROW.findall(table)
    height = LINE * (len(rows) + 2)
    parts = [f'<rect width="100%" height="100%" fill="white"/><text x="{LEFT}" y="18">Ratio to the baseline</text>']
    for index, (name, ratio, way, target) in enumerate(rows, 1):
        is_met = float(ratio) >= float(target) if way == "≥" else float(ratio) <= float(target)
        top, end, mark = LINE * index + 4, LEFT + UNIT * float(ratio), LEFT + UNIT * float(target)
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{end - LEFT:.0f}" height="17" fill="{MET if is_met else MISSED}"/>',
            f'<rect x="{mark - 1:.0f}" y="{top - 3}" width="2" height="23"/>',
            f'<text x="{max(end, mark) + 8:.0f}" y="{top + 13}">{ratio} (target {way} {target})</text>',
        ]
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" style="font: 13px sans-serif">'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(plot((DOCS / "performance.md").read_text()))
