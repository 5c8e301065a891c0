from pathlib import Path

import pytest

from megasweep.analysis.study.table_points import table_points
from megasweep.cli import main
from tests.analysis.study.ladders import AT, TITLES, final_losses, grid, studied, table

ROWS = grid(sizes=[1e8, 2e8], ratios=[20], rates=[5e-4, 1e-3], batches=[512, 1024])


def read(path):
    return [(p.params, p.tokens, p.lr, p.batch, p.loss) for p in table_points(Path(path))[0]]


def lines(separator=",", cell=str, titles=TITLES):
    return [separator.join(titles), *(separator.join(map(cell, row)) for row in ROWS)]


def with_thousands(value):
    return f"{value:,.0f}" if value > 100 else f"{value:.6f}"


def in_german(value):
    return with_thousands(value).translate(str.maketrans(",.", ".,"))


SAVED = {
    "with a mark and CRLF": "\r\n".join(lines()).encode("utf-8-sig"),
    "Unicode text": "\r\n".join(lines("\t")).encode("utf-16"),
    "old Mac": "\r".join(lines()).encode(),
    "decimal commas": "\n".join(lines(";", lambda v: str(v).replace(".", ","))).encode(),
    "German thousands": "\n".join(["sep=;", *lines(";", in_german)]).encode("cp1252"),
    "quoted thousands": "\n".join(lines(cell=lambda v: f'"{with_thousands(v)}"')).encode(),
    "scientific": "\n".join(lines(cell=lambda v: f"{v:.6E}")).encode(),
    "German scientific": "\n".join(lines(";", lambda v: f"{v:.6E}".replace(".", ","))).encode(),
    "empty rows and columns": ",,\n".join([*lines(), ",,,,", ",,,,"]).encode(),
    "typed titles": "\n".join(
        lines(", ", titles=("Params", " Tokens", "Learning rate", "Global Batch Size", "Loss "))
    ).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name):
    Path("saved.csv").write_bytes(SAVED[name])
    assert read("saved.csv") == list(map(tuple, ROWS))


def test_sizes_may_be_written_as_people_say_them():
    assert read(table([["125M", "2.5B", 3.1], ["1.3b", "1T", 2.2]])) == [
        (1.25e8, 2.5e9, None, None, 3.1),
        (1.3e9, 1e12, None, None, 2.2),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row of titles"),
        ("params,tokens,loss\n", "has 0 rows"),
        ("params,tokens,lr\n1,2,3\n", "no column called loss"),
        (
            "params,tokens,loss\n1e8,2e9,3\n-1,2e9,3\n",
            "runs.csv, below the titles: params is '-1'",
        ),
        ("params,tokens,loss\n1e8,,3\n", "tokens is ''"),
        ("params,tokens,loss\n1e8,inf,3\n", "tokens is 'inf'"),
        ("params,tokens,loss\n1e8,2e9,good\n", "loss is 'good'"),
        ("params,tokens,lr,loss\n1e8,2e9,0,3\n", "lr is '0'"),
        ("params,tokens,loss\n" + "1,1,1\n" * 100_001, "Give it 1 to 100,000"),
        (
            "params,tokens,loss\n" + "".join(f"{n},1,1\n" for n in range(1, 10_002)),
            "which is over 10,000",
        ),
        ("PK\x03\x04", "Save it as CSV"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_table_is_refused_and_no_report_is_written(text, message, capsys):
    Path("runs.csv").write_text(text)
    assert main(["study", "runs.csv"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--at", "params=7e9"], "should give params and tokens"),
        (["--at", "params=7e9,tokens=1e12,lr=1"], "should give params and tokens"),
        (["--at", "params=0,tokens=1e12"], "params=0"),
        (["--at", "params=7e9,tokens=nan"], "tokens=nan"),
        (["-o", "runs.csv"], "must name a .html file"),
        (["missing.csv"], "missing.csv"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    before = table(final_losses()).read_text()
    assert main(["study", "runs.csv", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert Path("runs.csv").read_text() == before


def test_a_forecast_that_is_refused_ends_in_an_error_after_the_rest(capsys):
    found = studied(table(final_losses(sizes=[1e8, 2e8])), AT, expect=2)
    assert len(found["best"]) == 6
    assert found["laws"]["loss"] is None
    assert "Train three sizes" in capsys.readouterr().err


@pytest.mark.slow
def test_several_tables_are_one_study_and_their_text_stays_text():
    rows, title = final_losses(), "<script>alert(1)</script>"
    first = table([[*row, "x"] for row in rows[:6]], ("params", "tokens", "loss", title), "<b>.csv")
    found = studied(first, table(rows[6:]), AT, "--at", "tokens=1T, params=7B")
    assert found["laws"]["loss"]["points"] == 12
    assert [forecast["params"] for forecast in found["forecasts"]] == [2.4e9, 7e9]
    page = Path("report.html").read_text()
    assert "&lt;b&gt;.csv are not used: &lt;script&gt;" in page
    assert "<script" not in page
