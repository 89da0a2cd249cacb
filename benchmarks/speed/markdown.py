"""Figures as Markdown tables."""

import statistics


def spread(values: list[float], style: str) -> str:
    if len(values) < 2:
        return "".join(f"{value:{style}}" for value in values)
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
