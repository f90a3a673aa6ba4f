"""The manual's code runs and its links lead somewhere; an installed package runs the README's example."""

import contextlib
import re
import shutil
import subprocess
import tempfile
import zipfile

import pytest

from tests.programs import ROOT, python
from tests.ranks import on

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.real_buckets
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    def run(program):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(program, {"__name__": "__main__"})

    ranks = re.search(r"<!-- ranks: (\d) -->", page.read_text())
    on(int(ranks[1]) if ranks else 1, run, "\n".join([code(PAGES[0])[0], *code(page)]))


def test_links_lead_to_a_file_and_a_heading():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page.name, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, link, anchor)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_readme_runs_when_installed_elsewhere(source, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "fmpt", project / "fmpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, project)
        (target,) = tmp_path.glob("*.whl")
        assert {"fmpt/py.typed", "fmpt/ops/update.c", "fmpt/ops/numbers.h"} <= set(zipfile.ZipFile(target).namelist())
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "."],
        ):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        target = f"git+file://{project}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", target)
    (tmp_path / "train.py").write_text(code(PAGES[0])[0] + "print(fmpt.__file__)\n")
    output = python("-W", "error::RuntimeWarning", "train.py", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert str(tmp_path / "site") in output and "skipped=0" in output
