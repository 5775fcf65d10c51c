import json

import pytest
from etils import epath

from gshard_moe.report import sweep_page


@pytest.mark.parametrize(
    ("gain", "dev_lead", "headline"),
    [
        (2, -1, "is ahead of dense: +2.00 BLEU, with a 95% interval of +1.00 to +3.00."),
        (-2, 1, "is behind dense: -2.00 BLEU"),
        (0.5, 1, "does not differ significantly from dense: +0.50 BLEU"),
    ],
)
def test_the_headline_follows_the_final_scores(tmp_path, monkeypatch, gain, dev_lead, headline):
    def run(count, **gains):
        sizes = dict.fromkeys(["parameters", "active_parameters", "train_seconds"], 600)
        directions = {"de-en": {"bleu": 9, "train_pairs": 9, **gains}}
        scores = {"dev_loss": None, "mean_bleu": 9, "tiers": {}, "directions": directions}
        return {"num_experts": count, "workdir": f"e{count}", **sizes, **scores, **gains}

    curves = ({"hours": [1, 2], "flops": [1, 2], "bleu": [5, 9 + lead]} for lead in (0, dev_lead))
    monkeypatch.setattr(sweep_page, "mean_curve", lambda _: next(curves))
    runs = [run(1), run(8, gain=gain, interval=[gain - 1, gain + 1])]
    sweep = {"split": "test", "steps": 600, "runs": runs}
    (tmp_path / "sweep.test.json").write_text(json.dumps(sweep))
    sweep_page.sweep_report(epath.Path(tmp_path))
    above_table = (tmp_path / "report.html").read_text().partition("<table")[0]
    assert f"The run with 8 experts {headline}" in above_table
    assert above_table.count("with 8 experts") == 1
