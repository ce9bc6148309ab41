"""Show how the time of `tdahub init` grows with the columns of a table.

Each table is like a gene table: an id, measurements, and a label. Each figure is the CPU time of
one run in a fresh process, counted from after the imports. `--against` names the src folder of
another checkout, which then reads the same files.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write(path: Path, rows: int, columns: int) -> Path:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print("sample", *(f"gene{k}" for k in range(columns)), "label", sep=",", file=file)
        for row in range(rows):
            cells = map(str, rng.lognormal(size=columns).round(3).tolist())
            print(f"s{row}", ",".join(cells), "ab"[row % 2], sep=",", file=file)
    return path


def init(path: Path) -> tuple[float, str]:
    from tdahub.cli import main

    with tempfile.TemporaryDirectory() as folder:
        sys.argv = ["tdahub", "init", str(path), "--out", f"{folder}/card.yaml"]
        started = time.process_time()
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(sys.stderr):
            main()
        return time.process_time() - started, "read" if os.listdir(folder) else "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--columns", nargs="+", type=int, default=[2_000, 20_000, 99_999, 101_000])
    parser.add_argument("--against", help="the src folder of another checkout")
    parser.add_argument("--one", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        init(write(options.one.with_name("small.csv"), 40, 2))  # for the imports
        print(*init(options.one))
        return
    others = {"other": os.environ | {"PYTHONPATH": options.against}} if options.against else {}
    print("| checkout | columns | outcome | CPU seconds | ms a column |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for columns in options.columns:
            path = write(Path(folder, "genes.csv"), options.rows, columns)
            for name, env in {"this": None, **others}.items():
                command = [sys.executable, __file__, "--one", str(path)]
                run = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
                spent, outcome = run.stdout.split()
                times = f"{float(spent):.2f} | {1000 * float(spent) / columns:.3f}"
                print(f"| {name} | {columns:,} | {outcome} | {times} |", flush=True)


if __name__ == "__main__":
    main()
