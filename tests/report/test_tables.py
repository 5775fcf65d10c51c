import csv

from gshard_moe.report.tables import INTERVAL, Table, as_csv, as_latex

ROWS = [["=A1", "1,234", "-0.5 to +1.5"], ["[a_b] & 5% \\input{x}", "-2.0", ""]]
TABLE = Table("Gains\nof all", ["setting", "steps", INTERVAL], [ROWS[:1], ROWS[1:]])


def test_csv_has_plain_numbers_and_no_formula():
    assert list(csv.reader(as_csv(TABLE).splitlines())) == [
        ["setting", "steps", "steps low", "steps high"],
        ["'=A1", "1234", "-0.5", "+1.5"],
        [ROWS[1][0], "-2.0", "", ""],
    ]


def test_latex_keeps_text_as_text():
    lines = as_latex(TABLE).splitlines()
    assert lines[:2] == ["% Gains of all", r"\begin{tabular}{lrr}"]
    assert lines[5] == r"=A1 & 1,234 & $-$0.5 to +1.5 \\"
    assert lines[7] == r"{[}a\_b] \& 5\% \textbackslash{}input\{x\} & $-$2.0 &  \\"
