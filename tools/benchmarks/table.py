"""Printing benchmarks' rows."""

import json

from rich.console import Console
from rich.table import Table


def report(title, rows, as_json):
    """Print the rows, and return whether none of them failed its check."""
    rows = list(rows)
    if as_json:
        print(json.dumps({"benchmark": title, "rows": rows}), flush=True)
    else:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        table = Table(*columns, title=title)
        for row in rows:
            table.add_row(*(_text(row.get(column, "")) for column in columns))
        Console(width=160).print(table)
    return all(row.get("ok", True) for row in rows)


def _text(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
