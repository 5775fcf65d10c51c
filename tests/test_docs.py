"""The manual's Python runs as a reader would run it: in a new process, with no flags parsed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.commands import metrics
from tests.compiling import as_for_users

DOCS = Path(__file__).parents[1] / "docs"


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


def test_the_python_guide(tmp_path):
    program = [sys.executable, "-c", python_in("python.md"), "--a_notebooks_own_flag"]
    shown = subprocess.check_output(
        program, cwd=tmp_path, env=as_for_users(), text=True, timeout=600
    )
    assert re.findall(r"^(\d+) \d", shown, re.MULTILINE) == ["10", "20", "30", "40", "50"]
    *earlier, last = metrics(tmp_path / "runs/a")
    assert last["loss"] < 3 <= earlier[-1]["loss"] and last["step"] > 50
    assert len(metrics(tmp_path / "runs/b")) == 20
