"""A reward that runs the reply as an SQL query: --reward sql_reward.py:same_result

For a database of your own, copy this file and change DATABASE. Give each row of your data an
"answer" that holds the rows of the right result, such as [[12]] or [["Ann", 3], ["Bo", 5]].

The one idea: check what a reply does, not how it is written. Many queries are right, and the model
may find any of them. But it may also write anything at all, so its query gets no trust.
"""

import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

DATABASE = Path("sql/cars.db")  # sql_task.py makes it

MAX_STEPS = 1_000_000  # of SQLite's virtual machine. One pass over our table takes about 10,000.
MAX_SECONDS = 2  # for a query whose single steps are slow
MAX_ROWS = 1_000
MAX_VALUE_BYTES = 10_000
MAX_MEMORY_BYTES = 200_000_000  # for all that SQLite does in this process
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


def same_result(reply: str, answer: list[list[Any]]) -> float:
    """1 if the query gives the answer's rows, in any order."""
    if not (isinstance(answer, list) and all(isinstance(row, list) for row in answer)):
        raise ValueError("the answer must be a list of rows, such as [[12]]")
    with closing(open_read_only(DATABASE)) as database:
        rows = run_query(database, reply)
    return float(rows is not None and comparable(rows) == comparable(answer))


def comparable(rows: list[list[Any]]) -> Counter[tuple[Any, ...]]:
    """The last digits of a sum depend on the order of its terms."""
    return Counter(tuple(round(v, 4) if isinstance(v, float) else v for v in row) for row in rows)


def open_read_only(path: Path) -> sqlite3.Connection:
    if not path.is_file():
        raise FileNotFoundError(f"there is no {path}: run sql_task.py, or change DATABASE")
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    database.execute("SELECT 1 FROM sqlite_master")  # a damaged file is no fault of the reply
    database.execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY_BYTES}")
    database.execute("PRAGMA temp_store = MEMORY")  # or a large sort would fill the disk
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    # A read-only connection could still ATTACH a file, or write a copy with VACUUM INTO.
    database.set_authorizer(
        lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY
    )
    return database


def run_query(database: sqlite3.Connection, query: str) -> list[list[Any]] | None:
    """The rows of the result. None if it is not one query, or fails, or goes past a limit."""
    steps, deadline = 0, monotonic() + MAX_SECONDS

    def must_stop() -> bool:
        nonlocal steps
        steps += 100
        return steps > MAX_STEPS or monotonic() > deadline

    database.set_progress_handler(must_stop, 100)
    try:
        with closing(database.execute(query)) as cursor:
            rows = cursor.fetchmany(MAX_ROWS + 1)
            is_query = cursor.description is not None  # a blank reply runs, and gives no rows
    except (sqlite3.Error, MemoryError, ValueError):
        return None
    return [list(row) for row in rows] if is_query and len(rows) <= MAX_ROWS else None
