"""How the cost of loading grows with the rows: python -m benchmarks.loading

Runs data_loader.py, which reads, splits and tokenizes every row, on numbered copies of the
shipped data.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.processes import PROJECT, run
from support.console import show_table

SIZES = (100, 10_000, 100_000)  # the first is nearly all start-up


def main() -> None:
    rows = [
        json.loads(line) for line in (PROJECT / "training_data.jsonl").read_bytes().splitlines()
    ]
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            path = Path(folder, f"{size}.jsonl")
            with path.open("w", encoding="utf-8") as file:
                for number in range(size):
                    row = rows[number % len(rows)]
                    file.write(json.dumps({**row, "input": f"Case {number}"}) + "\n")
            costs.append(run("data_loader.py", "--data", path))
    show_table(
        ["rows", "seconds", "beyond start-up", "peak GB"],
        [
            [f"{size:,}", f"{seconds:.1f}", f"{seconds - costs[0].seconds:.1f}", f"{gigabytes:.2f}"]
            for size, (seconds, gigabytes, _) in zip(SIZES, costs, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
