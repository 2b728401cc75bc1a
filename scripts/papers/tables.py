"""Rows of scores, saved one by one and printed as means."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scoring import Row

from icnet_bundle.io import write_table


def save(path: Path, rows: list[Row]) -> None:
    write_table(path, list(rows[0]), [list(row.values()) for row in rows])


def show(title: str, rows: list[Row], by: Sequence[str], columns: dict[str, str]) -> None:
    """Prints a Markdown table of the means of `columns`, each in its format, over the rows that agree in `by`."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(str(row[key]) for key in by), []).append(row)
    lines = [[*by, "Cases", *columns], ["---"] * (len(by) + 1 + len(columns))]
    for keys, group in groups.items():
        means = [format(np.mean([row[column] for row in group]), style) for column, style in columns.items()]
        lines.append([*keys, str(len(group)), *means])
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
