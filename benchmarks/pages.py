"""Check the page and the reproducers of every mismatch in a folder of cases.

python benchmarks/pages.py CASES [GROUP_OR_NAME ...] [--keep DIR]

A case is a folder with the models and a case.json that gives its `group`, `args`, `verdict` and any `random_inputs`.
It passes if its page leaves Chromium's console empty, and each finding has a reproducer that exits with 1.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, sync_playwright

OUTPUTS = ("--json", "report.json", "--html", "report.html", "--reproducers", "reproducers")
MOST_ROWS = 200


def run_case(source: Path, case: dict[str, Any], work: Path) -> subprocess.CompletedProcess[str]:
    shutil.copytree(source, work, copy_function=shutil.copyfile)
    work.chmod(0o755)
    for name, shape in case.get("random_inputs", {}).items():
        np.save(work / name, np.random.default_rng(0).random(shape, dtype="float32"))
    # `explain` holds a model against a file, so there are no two results for a script to show.
    outputs = OUTPUTS[:-2] if case["args"][0] == "explain" else OUTPUTS
    command = [sys.executable, "-m", "onnxdiff", *case["args"], *outputs]
    return subprocess.run(command, cwd=work, capture_output=True, text=True)


def console_errors(browser: Browser, file: Path) -> list[str]:
    """While the page loads, and while its regions are shown one after the other."""
    errors: list[str] = []
    with browser.new_page() as page:
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(file.as_uri())
        for button in page.locator(".card[open] > [data-region]").all():
            button.click()
        if page.locator("#tree").is_visible():
            page.click("#unfold")
            page.press("#tree", "Home")
            for _ in range(min(MOST_ROWS, 2 * len(json.loads(page.text_content("#data") or "")["regions"]))):
                page.keyboard.press("ArrowDown")
    return errors


def reproducer_statuses(work: Path) -> Iterator[int]:
    for script in sorted(work.glob("reproducers/*/reproduce.py"), key=lambda path: int(path.parent.name)):
        done = subprocess.run([sys.executable, script.name], cwd=script.parent, capture_output=True, text=True)
        # Python exits with 1 after an exception too, which shows no difference.
        yield -1 if "Traceback (most recent call last)" in done.stderr else done.returncode


def check_case(browser: Browser, source: Path, case: dict[str, Any], work: Path) -> tuple[bool, str]:
    done = run_case(source, case, work)
    if done.returncode != 1:
        return False, f"exit status {done.returncode}: {done.stderr.strip()[-200:]!r}"
    errors, statuses = console_errors(browser, work / "report.html"), list(reproducer_statuses(work))
    findings = json.loads((work / "report.json").read_bytes())["findings"]
    expected = [1] * len(findings) if "--reproducers" in done.args else []
    size = (work / "report.html").stat().st_size / 1000
    exits = ", ".join("crash" if status < 0 else str(status) for status in statuses) or "none"
    words = f"page {size:.0f} KB, console errors {errors or 0}, findings {len(findings)}, reproducers exit {exits}"
    return not errors and statuses == expected, words


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("only", nargs="*", help="groups or names of cases")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave each case's files in a new folder here")
    options = parser.parse_args()
    chromium = shutil.which("chromium") or parser.error("chromium is not on PATH")
    results = []
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=chromium)
        for path in sorted(options.cases.glob("*/case.json")):
            case, name = json.loads(path.read_bytes()), path.parent.name
            if case["verdict"] == "mismatch" and (not options.only or {name, case["group"]} & set(options.only)):
                passed, words = check_case(browser, path.parent, case, Path(options.keep or scratch, name).absolute())
                results.append(passed)
                print(f"{'ok  ' if passed else 'FAIL'} {name}: {words}", flush=True)
    print(f"{sum(results)} of {len(results)} passed")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
