"""The tool of chapter 9: --tools tool_use/cars_tools.py

For a database of your own, copy this file, and change DATABASE and the docstring of `query`. That
docstring is all that the model is told about the tables.
"""

from contextlib import closing
from pathlib import Path

from sql_reward import open_read_only

DATABASE = Path("cars/cars.db")  # python -m tool_use.cars makes it
MAX_ROWS = 5  # so that reading the whole table is no way to an answer


def query(sql: str) -> str:
    """Reads cars(plate, brand, color, city, year, price, miles, dealer).

    Args:
        sql: An SQLite query.
    """
    with closing(open_read_only(DATABASE)) as database:
        rows = database.execute(sql).fetchmany(MAX_ROWS + 1)
    if len(rows) > MAX_ROWS:
        raise ValueError(f"more than {MAX_ROWS} rows")
    cells = ([round(cell, 2) if isinstance(cell, float) else cell for cell in row] for row in rows)
    return "\n".join(", ".join(map(str, row)) for row in cells) or "no rows"
