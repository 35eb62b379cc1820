"""The commands of the READMEs, as a user would paste them. Each exits with 0, or as its comment says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def commands(readme):
    blocks = re.findall(r"```sh\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]


def cases():
    for folder in sorted(path.parent for path in ROOT.glob("examples/*/README.md")):
        downloads = folder.name in ("chat", "language")
        yield pytest.param(folder, id=folder.name, marks=[pytest.mark.pretrained] if downloads else [])


@pytest.mark.parametrize("folder", list(cases()))
def test_an_examples_commands(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "my 例子")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert commands(folder / "README.md")
    for command in commands(folder / "README.md"):
        done = subprocess.run(command, shell=True, cwd=copy, env=environment, capture_output=True, text=True)
        status = re.search(r"# exits (\d)", command)
        assert done.returncode == int(status[1] if status else 0), f"{command}\n{done.stdout}{done.stderr}"
        assert "Not judged" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    "page", ["README.md", "README.zh-CN.md", "docs/porting.md", "docs/porting.zh-CN.md", "docs/recipes.md"]
)
def test_a_page_shows_only_commands_that_an_example_runs(page):
    def bare(lines):
        return {line.partition("  #")[0].strip() for line in lines if line.startswith("onnxdiff ")}

    shown = bare(commands(ROOT / page))
    assert shown and shown <= bare(line for readme in ROOT.glob("examples/*/README.md") for line in commands(readme))


def test_links_between_the_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, f"{page.name}: {file}#{anchor}"
