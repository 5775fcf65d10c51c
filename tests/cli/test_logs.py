import logging

import pytest

from gshard_moe.cli.terminal import show_logs


@pytest.mark.parametrize("library", ["absl", "asyncio", "concurrent.futures"])
def test_a_librarys_error_is_shown_with_its_cause_on_one_line(library, caplog):
    show_logs()
    logging.getLogger(library).error("Step %d failed", 3, exc_info=OSError("50% full"))
    assert caplog.messages == ["Step 3 failed (OSError: 50% full)"]
    assert "Traceback" not in caplog.text
