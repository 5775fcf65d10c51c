import numpy as np
import pytest

from gshard_moe.config import RoutingConfig
from gshard_moe.report import problems


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ([100, 300, 50, 200], []),
        ([500, 500], []),
        ([400, 0, 300, 300, 300, 1, 300, 300], ["2 of 8 experts are dead (1, 5)"]),
        ([900, 900, 50, 50], ["collapsed. 95% of the choices go to 2 of 4"]),
        ([900, 900, 0, 0], ["collapsed", "dead (2, 3)"]),
        ([700] + [100] * 7, ["collapsed. 100% of the tokens choose expert 0"]),
        ([7000] * 4 + [40] * 28, ["collapsed. 97% of the choices go to 8 of 32"]),
        ([9, 9, 0, 0], ["too little text"]),
    ],
)
def test_routers(load, expected):
    found = list(problems.about_routers({"Layer": np.array([load])}, RoutingConfig()))
    assert len(found) == len(expected)
    assert all(words in text for words, text in zip(expected, found, strict=True))


def test_the_wrong_language_is_named_only_where_it_was_counted():
    sound = dict.fromkeys(problems.FAULTS, 0)
    shares = {"de-fr": 0.4, "de-en": 0.01, "de-tlh": None}
    [text] = problems.about_output({d: sound | {"wrong_language": x} for d, x in shares.items()})
    assert text.endswith("are in the wrong language in de-fr.")


def test_dropping():
    assert not list(problems.about_training([{"dropped_fraction": x} for x in (0.5, 0.01)]))
    assert "50% of the choices" in next(problems.about_training([{"dropped_fraction": 0.5}]))


def test_an_own_loop_may_log_only_its_own_metrics():
    assert not list(problems.about_training([{"step": 1, "mine": 2.0}]))
