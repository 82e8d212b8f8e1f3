"""A task with right answers: questions about a table of used cars, to be answered in SQL.

Writes the database and seven files of questions in sql/. No query stands in two of them.

The one idea: a worked example costs somebody's time, but a result can be had in bulk. So there are
few worked rows, and many practice rows that hold only the result.
"""

import json
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeInt

from sql_reward import DATABASE, comparable
from support.cli import run_script
from support.commands import command
from support.console import say
from support.outputs import check_outputs, writing
from support.settings import OutputSettings

ROWS = {"worked": 48, "practice": 2000, "validation": 100, "test": 300, "hard": 200}
WIDELY_WORDED = {"varied": 200, "unlabelled": 800}
CARS = 2000
VALUES: dict[str, list[Any]] = {
    "brand": ["Ford", "Toyota", "Honda", "Fiat", "Volvo", "Audi"],
    "color": ["red", "blue", "green", "black", "white", "silver"],
    "city": ["Paris", "Rome", "Berlin", "Madrid", "Oslo", "Vienna"],
    "year": list(range(2003, 2022)),
    "price": list(range(5000, 26000, 1000)),
    "miles": list(range(20000, 190000, 10000)),
}

# The last wording in each list is kept for hard.jsonl. One that ends in "cars" is an adjective.
CONDITIONS = {
    ("brand", "="): ["{} cars", "made by {}", "from {}", "with a {} badge"],
    ("color", "="): ["{} cars", "painted {}", "in {}", "with a {} finish"],
    ("city", "="): ["in {}", "for sale in {}", "from {}", "parked in {}"],
    ("year", "="): ["{} cars", "built in {}", "from {}", "dating from {}"],
    ("year", ">"): ["built after {}", "newer than {}", "from after {}", "made later than {}"],
    ("year", "<"): ["built before {}", "older than {}", "from before {}", "made earlier than {}"],
    ("price", ">"): ["over ${}", "costing more than {}", "priced above {}", "dearer than {}"],
    ("price", "<"): ["under ${}", "cheaper than {}", "priced below {}", "going for less than {}"],
    ("miles", ">"): [
        "with over {} miles",
        "driven more than {} miles",
        "with a mileage above {}",
        "that have done upwards of {} miles",
    ],
    ("miles", "<"): [
        "with under {} miles",
        "driven less than {} miles",
        "with a mileage below {}",
        "that have done fewer than {} miles",
    ],
}
# What is asked for: (what to select, and in which order).
QUESTIONS = {
    ("COUNT(*)", ""): [
        "How many {} are there?",
        "Count the {}.",
        "What is the number of {}?",
        "Tell me how large our stock of {} is.",
    ],
    ("AVG(price)", ""): [
        "What is the average price of {}?",
        "On average, how much do {} cost?",
        "Find the mean price of {}.",
        "What does one typically pay for {}?",
    ],
    ("AVG(miles)", ""): [
        "What is the average mileage of {}?",
        "On average, how far have {} gone?",
        "Find the mean mileage of {}.",
        "How many miles do {} typically show?",
    ],
    ("SUM(price)", ""): [
        "What is the total price of {}?",
        "Together, how much do {} cost?",
        "Add up the prices of {}.",
        "What would it cost to buy all {}?",
    ],
    ("SUM(miles)", ""): [
        "What is the total mileage of {}?",
        "Together, how far have {} gone?",
        "Add up the miles of {}.",
        "What is the combined distance covered by {}?",
    ],
    ("plate", "price ASC"): [
        "List the {n} cheapest {}.",
        "Which are the {n} least expensive {}?",
        "Show the {n} lowest-priced {}.",
        "Name the {n} most affordable {}.",
    ],
    ("plate", "price DESC"): [
        "List the {n} priciest {}.",
        "Which are the {n} most expensive {}?",
        "Show the {n} highest-priced {}.",
        "Name the {n} costliest {}.",
    ],
    ("plate", "miles ASC"): [
        "List the {n} least driven {}.",
        "Which are the {n} least used {}?",
        "Show the {n} lowest-mileage {}.",
        "Name the {n} least travelled {}.",
    ],
    ("plate", "miles DESC"): [
        "List the {n} most driven {}.",
        "Which are the {n} most used {}?",
        "Show the {n} highest-mileage {}.",
        "Name the {n} most travelled {}.",
    ],
}
# The wider range in which people ask, for WIDELY_WORDED alone. None has a key word of hard.jsonl's.
MORE_WORDINGS = {
    (
        "brand",
        "=",
    ): "built by {}|of the {} brand|whose maker is {}|manufactured by {}|{}-built cars",
    ("color", "="): "that are {}|whose color is {}|with {} paint|that come in {}|{}-colored cars",
    ("city", "="): "located in {}|available in {}|on offer in {}|at our {} lot|waiting in {}",
    ("year", "="): "made in {}|of model year {}|produced in {}|whose year is {}|{}-model cars",
    ("year", ">"): "made after {}|more recent than {}|with a year above {}|produced after {}",
    ("year", "<"): "made before {}|that predate {}|with a year below {}|produced prior to {}",
    ("price", ">"): "above ${}|pricier than {}|that cost over {}|with a price higher than {}",
    ("price", "<"): "below ${}|costing less than {}|that cost under {}|with a price lower than {}",
    ("miles", ">"): "with more than {} miles|past {} miles|whose odometer is over {}|"
    "with a mileage higher than {}",
    ("miles", "<"): "with less than {} miles|short of {} miles|whose odometer is under {}|"
    "with a mileage lower than {}",
    ("COUNT(*)", ""): "How many {} do we have?|Give me a count of {}.|I need the number of {}.|"
    "Can you tally the {}?|number of {}",
    ("AVG(price)", ""): "How expensive are {} on average?|Give me the average cost of {}.|"
    "I need the mean cost of {}.|Can you average the prices of {}?|avg price of {}",
    ("AVG(miles)", ""): "How many miles are on {} on average?|Give me the average miles of {}.|"
    "I need the mean odometer reading of {}.|Can you average the mileage of {}?|avg mileage of {}",
    ("SUM(price)", ""): "How much are {} worth in total?|Give me the total value of {}.|"
    "I need the sum of the prices of {}.|Can you total the cost of {}?|total cost of {}",
    ("SUM(miles)", ""): "How many miles are on {} in total?|Give me the total miles of {}.|"
    "I need the sum of the mileages of {}.|Can you total the mileage of {}?|total mileage of {}",
    ("plate", "price ASC"): "Which {n} {} cost the least?|Give me the {n} cheapest {}.|"
    "I need the {n} lowest-cost {}.|Can you find the {n} least pricey {}?|{n} cheapest {}",
    ("plate", "price DESC"): "Which {n} {} cost the most?|Give me the {n} priciest {}.|"
    "I need the {n} highest-cost {}.|Can you find the {n} most valuable {}?|{n} top-priced {}",
    ("plate", "miles ASC"): "Which {n} {} have the fewest miles?|Give me the {n} least used {}.|"
    "I need the {n} lowest-odometer {}.|Can you find the {n} least worn {}?|{n} least driven {}",
    ("plate", "miles DESC"): "Which {n} {} have the most miles?|Give me the {n} most used {}.|"
    "I need the {n} highest-odometer {}.|Can you find the {n} most worn {}?|{n} most driven {}",
}
NUMBERS = {2: "two", 3: "three", 4: "four", 5: "five"}

Style = Literal["usual", "new", "wide"]


@dataclass(frozen=True, kw_only=True)
class TaskSettings(OutputSettings):
    seed: NonNegativeInt = 0
    """Fixes the questions. The database is the same for every seed."""


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any


@dataclass(frozen=True)
class Query:
    select: str
    where: tuple[Condition, ...]
    order: str
    limit: int  # 0 where there is no order

    @property
    def sql(self) -> str:
        tests = " AND ".join(f"{c.column} {c.operator} {c.value!r}" for c in self.where)
        order = f" ORDER BY {self.order} LIMIT {self.limit}" * bool(self.order)
        return f"SELECT {self.select} FROM cars{f' WHERE {tests}' * bool(tests)}{order}"

    def near_misses(self) -> Iterator["Query"]:
        """The same with one condition left out, or with another operator, or another value."""
        for place, (column, operator, value) in enumerate(self.where):
            before, after = self.where[:place], self.where[place + 1 :]
            yield replace(self, where=before + after)
            others = [Condition(column, other, value) for other in "=<>" if other != operator]
            if operator == "=":
                others += [Condition(column, "=", v) for v in VALUES.get(column, ()) if v != value]
            yield from (replace(self, where=(*before, other, *after)) for other in others)


def fill_database(database: sqlite3.Connection, seed: int = 0) -> None:
    """No two cars share a price or a mileage, so an order has no ties."""
    draws = random.Random(seed)
    prices, miles = draws.sample(range(2000, 30000), CARS), draws.sample(range(200_000), CARS)
    database.execute(
        "CREATE TABLE cars (plate TEXT, brand TEXT, color TEXT, city TEXT, year INTEGER, "
        "price INTEGER, miles INTEGER)"
    )
    for number in range(CARS):
        plate = f"{''.join(draws.choices(ascii_uppercase, k=2))}-{number:04}"
        car = [plate, *(draws.choice(VALUES[name]) for name in ("brand", "color", "city"))]
        car += [draws.randint(2000, 2024), prices[number], miles[number]]
        database.execute("INSERT INTO cars VALUES (?, ?, ?, ?, ?, ?, ?)", car)
    database.commit()


def draw_wording(draws: random.Random, meaning: tuple[str, str], style: Style) -> str:
    *usual, new = (CONDITIONS | QUESTIONS)[meaning]
    more = MORE_WORDINGS[meaning].split("|") if style == "wide" else []
    return new if style == "new" else draws.choice(usual + more)


def draw_cars(
    draws: random.Random, columns: list[str], style: Style
) -> tuple[str, tuple[Condition, ...]]:
    """Words such as "red cars in Rome", and their condition on each of the columns."""
    phrases = {}
    for column in columns:
        operator = draws.choice([operator for name, operator in CONDITIONS if name == column])
        condition = Condition(column, operator, draws.choice(VALUES[column]))
        phrases[condition] = draw_wording(draws, (column, operator), style).format(condition.value)
    before = [each for each, phrase in phrases.items() if phrase.endswith(" cars")]
    after = [each for each in phrases if each not in before]
    cars = "".join(phrases[each].removesuffix("cars") for each in before) + "cars "
    return (cars + " and ".join(phrases[each] for each in after)).strip(), (*before, *after)


def draw_question(draws: random.Random, conditions: int, style: Style) -> tuple[str, Query]:
    cars, where = draw_cars(draws, draws.sample(list(VALUES), conditions), style)
    select, order = draws.choice(list(QUESTIONS))
    limit = draws.choice(list(NUMBERS)) if order else 0
    question = draw_wording(draws, (select, order), style).format(cars, n=NUMBERS.get(limit))
    return question, Query(select, where, order, limit)


def telling_result(database: sqlite3.Connection, query: Query) -> list[list[Any]] | None:
    """None if a wrong query could well give the same, since a model would be paid for that one."""

    def result(query: Query) -> list[list[Any]]:
        return [list(row) for row in database.execute(query.sql)]

    [[matching]] = result(Query("COUNT(*)", query.where, "", 0))
    if matching <= max(NUMBERS):
        return None
    right = result(query)
    is_shared = any(comparable(result(miss)) == comparable(right) for miss in query.near_misses())
    return None if is_shared else right


def make_rows(database: sqlite3.Connection, seed: int) -> dict[str, list[dict[str, Any]]]:
    """The first half of the hard rows has new wordings, and the second has three conditions."""
    draws, asked = random.Random(seed), set()
    sizes = ROWS | WIDELY_WORDED
    files: dict[str, list[dict[str, Any]]] = {name: [] for name in sizes}
    # The large file comes late, or it would use up the queries with one condition.
    for name in (*sorted(ROWS, key=ROWS.__getitem__), *WIDELY_WORDED):
        rows = files[name]
        while len(rows) < sizes[name]:
            is_new = name == "hard" and len(rows) < ROWS[name] / 2
            conditions = 3 if name == "hard" and not is_new else draws.choice([1, 2, 2, 2])
            style: Style = "new" if is_new else "wide" if name in WIDELY_WORDED else "usual"
            question, query = draw_question(draws, conditions, style)
            meaning = replace(query, where=tuple(sorted(query.where)))
            if meaning not in asked and (answer := telling_result(database, query)):
                asked.add(meaning)
                worked = {} if name in ("practice", "validation") else {"response": query.sql}
                labels = {} if name == "unlabelled" else {**worked, "answer": answer}
                rows.append({"instruction": question, **labels})
    return files


def data_file(name: str) -> Path:
    return DATABASE.with_name(f"{name}.jsonl")


def write_task(seed: int, overwrite: bool) -> None:
    sizes = ROWS | WIDELY_WORDED
    paths = [DATABASE, *map(data_file, sizes)]
    check_outputs(paths, overwrite, flag="working directory")
    with closing(sqlite3.connect(":memory:")) as database, writing(paths, overwrite) as drafts:
        fill_database(database)
        drafts[0].write_bytes(database.serialize())
        for draft, rows in zip(drafts[1:], make_rows(database, seed).values(), strict=True):
            draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    files = ", ".join(f"{name}.jsonl ({rows:,} rows)" for name, rows in sizes.items())
    say(f"Saved {DATABASE}, and beside it {files}.")


def main(settings: TaskSettings) -> None:
    write_task(settings.seed, settings.overwrite)
    say(f"Next: {command('data_loader.py', '--data', data_file('worked'))}")


if __name__ == "__main__":
    run_script(main, TaskSettings, __doc__)
