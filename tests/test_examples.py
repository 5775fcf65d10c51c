import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/own_model.py"


def test_the_example_learns_with_one_expert_on_each_device():
    shown = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=600)
    first, *_, last = map(float, re.findall(r"error (\S+)", shown))
    assert last < first / 10
    assert "all-to-alls in a step: 4" in shown and "(1, 32, 64)" in shown
    assert len(EXAMPLE.read_text().splitlines()) < 60
