import pytest

from gshard_moe.report.sweep_page import overtaking

BASELINE = {"hours": [1, 2, 3, 4], "bleu": [10, 14, 16, 17]}


@pytest.mark.parametrize(
    ("hours", "bleu", "verdict", "at"),
    [
        ([2, 4], [12, 19], "overtakes", 3 + 0.5 / 2.5),
        ([1, 2, 3, 4], [11, 13, 17, 18], "overtakes", 2.5),  # an early lead that was lost
        ([2, 4, 6], [15, 19, 20], "always", 2),
        ([2, 4, 8], [15, 16, 30], "never", None),  # what came after the baseline's end
        ([5, 6], [30, 31], "unknown", None),
        ([], [], "unknown", None),
    ],
)
def test_overtaking(hours, bleu, verdict, at):
    found = overtaking({"hours": hours, "bleu": bleu}, BASELINE, "hours")
    assert found == {"verdict": verdict, "at": pytest.approx(at)}
