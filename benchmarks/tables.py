"""Prints timings as Markdown. They come as lists of seconds, by contender and column."""

import statistics


def medians(results):
    return {key: statistics.median(runs) for key, runs in results.items()}


def row(label, cells):
    print(f"| {label} | {' | '.join(cells)} |")


def heading(label, columns):
    row(label, columns)
    row("---", ["---"] * len(columns))


def columns_of(results):
    return list(dict.fromkeys(column for _, column in results))


def seconds_table(results, names):
    middle, columns = medians(results), columns_of(results)
    heading("Seconds: median (range)", columns)
    for name in names:
        keys = [(name, column) for column in columns]
        shown = {k: f"{middle[k]:.2f} ({min(results[k]):.2f}-{max(results[k]):.2f})" for k in keys if k in results}
        row(name, [shown.get(key, "") for key in keys])


def ratio_row(results, label, others, ours):
    """The fastest of the others over ours."""
    middle, cells = medians(results), []
    for column in columns_of(results):
        found = [middle[name, column] for name in others if (name, column) in middle]
        cells.append(f"**{min(found) / middle[ours, column]:.2f}**" if found and (ours, column) in middle else "")
    row(f"**{label}**", cells)


def memory_row(peaks, ours):
    """`peaks` are bytes beyond the state, by contender and column."""
    row(f"{ours}'s memory beyond the state", [f"{max(peaks[ours, c]) / 2**20:.0f} MiB" for c in columns_of(peaks)])
