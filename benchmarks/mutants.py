"""Plant one seeded change in a matching pair, many times over, and count how often onnxdiff is wrong."""

import argparse
import json
import time
import traceback
from collections import Counter
from pathlib import Path

from mutation.trials import trial

# Each mistake, and the mutants of which it could have been made.
MISTAKES = {
    "false match": lambda row: row.get("truth") == "different",
    "false alarm": lambda row: row.get("truth") == "equal",
    "inconclusive": lambda row: True,
    "wrong place": lambda row: row.get("truth") != "equal" and row.get("verdict") == "mismatch",
    "further findings": lambda row: row.get("truth") != "equal" and row.get("verdict") == "mismatch",
    "crash": lambda row: True,
}


def seeds(text: str) -> range:
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def summarise(rows: list[dict]) -> None:
    print(f"{len(rows)} mutants, {sum(row['seconds'] for row in rows) / len(rows):.1f} s of CPU each")
    for column in ("pair", "kind", "wrap", "truth"):
        print(f"{column}:", dict(Counter(row[column] for row in rows if column in row)))
    print("slight:", dict(Counter(row["verdict"] for row in rows if row.get("truth") == "slight")))
    for mistake, possible in MISTAKES.items():
        made, total = [row["seed"] for row in rows if row["outcome"] == mistake], sum(map(possible, rows))
        print(f"{mistake}: {len(made)} of {total} ({len(made) / max(total, 1):.1%})", *made)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="such as 0:500, or 17")
    parser.add_argument("--ports", type=Path, help="a folder with the pairs llama, t5 and repvgg")
    parser.add_argument("--log", type=Path, help="a JSON line for each mutant; seeds that it holds are not run again")
    parser.add_argument("--reports", action="store_true", help="print the report of each mistake")
    options = parser.parse_args()
    wanted = [seed for each in options.seeds for seed in each]
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows = {row["seed"]: row for row in map(json.loads, lines)}
    for seed in wanted:
        if seed not in rows:
            start = time.process_time()
            try:
                row = trial(seed, options.ports)
            except Exception:
                row = {"seed": seed, "outcome": "crash", "report": traceback.format_exc(-6)}
            rows[seed] = row | {"seconds": round(time.process_time() - start, 2)}
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps(rows[seed]), file=log)
        if rows[seed]["outcome"] != "right":
            print(*(value for key, value in rows[seed].items() if key != "report"), sep=" | ", flush=True)
            print(f"{rows[seed]['report']}\n\n" * options.reports, end="")
    summarise([rows[seed] for seed in wanted])
    return int(any(rows[seed]["outcome"] in ("false match", "crash") for seed in wanted))


if __name__ == "__main__":
    raise SystemExit(main())
