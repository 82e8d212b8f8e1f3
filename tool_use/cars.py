"""A model that answers questions about used cars by querying their database.

Makes the task in cars/ if need be, and runs practice.py on it. Writes reports/tools.

The one idea: no answer can be known without the tool. A few worked transcripts show how to call
it, and the other rows have only a question and its answer.
"""

import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import practice
from sql_task import CARS, Condition, Query, draw_cars, draw_wording, fill_database, telling_result
from support.cli import run_script
from support.outputs import writing
from tool_use.cars_tools import DATABASE, query
from tool_use.course import FOLDER, CourseSettings, Problem, write_task

KINDS = ("one call", "two calls", "look first")
COLUMNS = ("brand", "color", "city", "year", "price", "miles")
# People ask for a dealer by this name alone, and the database has it in one of the longer forms.
DEALERS = (  # noqa: SIM905
    "Adler Baker Berg Carter Costa Dahl Duval Evans Fischer Garcia Hansen Jansen Keller Lang "
    "Martin Meyer Novak Olsen Parker Rossi Santos Silva Turner Vogel Walsh Weber Young Ziegler"
).split()
FORMS = ("{} Motors", "{} & Sons", "Auto {}", "{} Cars Ltd", "Garage {}", "{} Brothers")
SOLD_BY = ("sold by {}", "at the dealer {}", "offered by {}", "that {} sells")
# A condition whose value is another car's, so that a first query has to find it.
LIKE_A_CAR = {
    ("price", "<"): ("cheaper than {}", "costing less than {}", "priced below {}"),
    ("price", ">"): ("pricier than {}", "costing more than {}", "priced above {}"),
    ("year", ">"): ("newer than {}", "built after {}", "more recent than {}"),
    ("year", "<"): ("older than {}", "built before {}", "that predate {}"),
    ("miles", ">"): ("with more miles than {}", "driven further than {}"),
    ("miles", "<"): ("with fewer miles than {}", "driven less than {}"),
    ("city", "="): ("in the same city as {}", "for sale where {} is"),
    ("brand", "="): ("of the same brand as {}", "from the maker of {}"),
    ("color", "="): ("of the same color as {}", "painted like {}"),
}
# What is asked for, and the reply. The wordings of a total are those of sql_task.py.
TOTALS = {
    "COUNT(*)": "There are {} of them.",
    "AVG(price)": "They cost ${} on average.",
    "AVG(miles)": "They have {} miles on average.",
    "SUM(price)": "They cost ${} in all.",
    "SUM(miles)": "They have {} miles in all.",
}
EXTREMES = {
    "price ASC": ("cheapest", "least expensive"),
    "price DESC": ("priciest", "most expensive"),
    "miles ASC": ("least driven", "least used"),
    "miles DESC": ("most driven", "most used"),
}
SLIPS = {"miles": "mileage", "color": "colour", "brand": "make", "price": "cost"}


@dataclass(frozen=True, kw_only=True)
class CarsSettings(CourseSettings):
    task: Path = DATABASE.parent
    """The folder for the task's questions."""
    tools: Path | None = FOLDER / "cars_tools.py"
    """A Python file whose functions the model may call."""
    output_dir: Path = Path("reports/tools")
    """Where the models and the results go."""


def write_database() -> None:
    """The table of sql_task.py, with a dealer for each car."""
    draws = random.Random(0)
    names = [draws.choice(FORMS).format(name) for name in DEALERS]
    with closing(sqlite3.connect(":memory:")) as database, writing([DATABASE], False) as [draft]:
        fill_database(database)
        database.execute("ALTER TABLE cars ADD dealer TEXT")
        sellers = [(draws.choice(names), row + 1) for row in range(CARS)]
        database.executemany("UPDATE cars SET dealer = ? WHERE rowid = ?", sellers)
        database.commit()
        draft.write_bytes(database.serialize())


def draw_problem(database: sqlite3.Connection, draws: random.Random, place: int) -> Problem | None:
    """The kinds take turns. None if a wrong query could well give the same answer."""
    kind, (column, operator) = KINDS[place % 3], draws.choice(list(LIKE_A_CAR))
    others = [each for each in COLUMNS if each != column]
    conditions = draws.choice([1, 2, 2] if kind == "one call" else [0, 1, 1])
    cars, where = draw_cars(draws, draws.sample(others, conditions), "usual")
    calls, joint = [], " " if cars.endswith("cars") else " and "
    if kind == "two calls":
        plate = query(f"SELECT plate FROM cars WHERE rowid = {draws.randint(1, CARS)}")
        cars += joint + draws.choice(LIKE_A_CAR[column, operator]).format(plate)
        calls = [f"SELECT {column} FROM cars WHERE plate = '{plate}'"]
    elif kind == "look first":
        name, column, operator = draws.choice(DEALERS), "dealer", "="
        cars += joint + draws.choice(SOLD_BY).format(name)
        calls = [f"SELECT DISTINCT dealer FROM cars WHERE dealer LIKE '%{name}%'"]
    where += tuple(Condition(column, operator, database.execute(c).fetchone()[0]) for c in calls)

    if (wanted := draws.choice([*TOTALS, *EXTREMES])) in TOTALS:
        question, reply = draw_wording(draws, (wanted, ""), "usual").format(cars), TOTALS[wanted]
        last = Query(wanted, where, "", 0)
    else:
        question = f"Which is the {draws.choice(EXTREMES[wanted])} of the {cars}?"
        last, reply = Query("plate", where, wanted, 1), "It is the car with the plate {}."
    if not telling_result(database, last):
        return None
    calls.append(last.sql)
    slips = (calls[0].replace(right, wrong) for right, wrong in SLIPS.items() if right in calls[0])
    slip = next(slips, "") if place % 6 == 0 else ""
    return Problem((wanted, frozenset(where)), kind, question, calls, reply, slip)


def main(settings: CarsSettings) -> None:
    if not DATABASE.exists():
        write_database()
    if not (settings.task / "worked.jsonl").exists():
        with closing(sqlite3.connect(DATABASE)) as database:
            write_task(settings.task, partial(draw_problem, database), query)
    practice.main(settings)


if __name__ == "__main__":
    run_script(main, CarsSettings, __doc__)
