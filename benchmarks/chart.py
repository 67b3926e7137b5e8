"""Draws medians as an SVG file: a panel of bars for each column, on one scale."""

from html import escape

_LABELS, _PANEL, _LONGEST, _ROW = 170, 220, 170, 22


def bars(medians, ours):
    names, columns = (list(dict.fromkeys(part)) for part in zip(*medians, strict=True))
    names.sort(key=lambda name: (name != ours, name.lower()))
    scale, width, height = _LONGEST / max(medians.values()), _LABELS + _PANEL * len(columns), _ROW * (len(names) + 2)
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for row, name in enumerate(names, 2):
        parts.append(f'<text x="{_LABELS - 10}" y="{_ROW * row}" text-anchor="end">{escape(name)}</text>')
    for panel, column in enumerate(columns):
        left = _LABELS + _PANEL * panel
        parts.append(f'<text x="{left}" y="{_ROW}" font-weight="bold">{escape(column)}, seconds</text>')
        for row, name in enumerate(names, 2):
            if seconds := medians.get((name, column)):
                colour, length = "#1a66c2" if name == ours else "#a0a6ad", round(seconds * scale)
                parts.append(f'<rect x="{left}" y="{_ROW * row - 12}" width="{length}" height="15" fill="{colour}"/>')
                parts.append(f'<text x="{left + length + 5}" y="{_ROW * row}">{seconds:.2f}</text>')
    size = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
