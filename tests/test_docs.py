"""Every example in the manual runs."""

import re
import runpy
import shlex

import matplotlib
import pytest
from matplotlib import pyplot

from fastlr.cli import main
from tests.support import ROOT

PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES)
def test_manual_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    namespace = {}
    for language, code in blocks:
        if language == "python":
            exec(code, namespace)
        elif page == "docs/tutorial.md":  # other pages' commands name files that do not exist
            for command in code.splitlines():
                assert main(shlex.split(command)[1:]) == 0
    pyplot.close("all")  # other tests assert that no figure is open
    assert hasattr(namespace["model"], "coef_")


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_example_scripts_converge(script):
    assert runpy.run_path(script)["model"].converged_
