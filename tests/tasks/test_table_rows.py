import gzip

import pytest

from rollout_worker.tasks import TaskFile
from tests.tasks.files import complaint, read

HEADER = "prompt,answer,n,user_note\n"
BODY = '"Café: a, b; or ""c""?\nSay it.",007,4,x\nplain,1.50,,\n'
TEXT = HEADER + BODY
MEANT = [
    {"prompt": 'Café: a, b; or "c"?\nSay it.', "n": 4, "data": {"answer": "007", "user_note": "x"}},
    {"prompt": "plain", "data": {"answer": "1.50", "user_note": None}},
]


def delimited_by(mark):
    return TEXT.replace(",", mark).replace(f"a{mark} b", "a, b")


SAVED = {
    "plain": TEXT,
    "mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "unicode text from Excel": delimited_by("\t").replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(TEXT.encode()),
    "semicolons": delimited_by(";"),
    "bars": delimited_by("|"),
    "spaces after commas": delimited_by(", "),
    "sep line": "sep=:\n" + delimited_by(":"),
    "titles": "Tasks for May,,,\nMade by: Ana; Bo\n" + TEXT,
    "a title as wide as the table": "a,b,c,d\n,,,\n" + TEXT,
    "a title that is a column's name": "Problem\n\n" + TEXT,
    "comments": "# one, two, three, four, five\n" + TEXT,
    "empty rows": "\n" + HEADER + ",,,\n\n" + BODY + " , ,,\n\n",
    "header case and spaces": "Prompt , ANSWER,N,User Note\u00a0\n" + BODY,
    "trailing empty columns": TEXT.replace("note\n", "note,,\n").replace("x\n", "x,,,,\n"),
    "empty last cells left out": TEXT.replace("1.50,,", "1.50"),
    "row numbers from pandas": "," + HEADER + "0," + BODY.replace("plain", "1,plain"),
    "joined": TEXT.replace("plain", "\ufeff" + HEADER + "plain"),
}


@pytest.mark.parametrize("name", ["t.csv", "t.TSV", "t.txt"])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved_and_named(tmp_path, name, way):
    assert read(tmp_path / name, SAVED[way]) == MEANT


def test_a_task_is_named_by_the_line_that_it_starts_on(tmp_path):
    (tmp_path / "t.csv").write_text("Title\n\n" + TEXT)
    with TaskFile(tmp_path / "t.csv") as tasks:
        assert [task.request.task_id for task in tasks] == ["t.csv:4", "t.csv:6"]


def test_with_one_column_commas_are_text(tmp_path):
    rows = read(tmp_path / "t.csv", 'question\nRed, or blue; why?\n"Two\nlines"\n')
    assert rows == [{"prompt": "Red, or blue; why?"}, {"prompt": "Two\nlines"}]


def test_a_cell_may_be_longer_than_the_csv_modules_own_limit(tmp_path):
    assert read(tmp_path / "t.csv", f"prompt,n\n{'x' * 300_000},2\n") == [{"prompt": "x" * 300_000, "n": 2}]


def test_spaces_around_a_prompt_are_kept(tmp_path):
    assert read(tmp_path / "t.csv", "n,prompt\n 2 ,  def f(): \n") == [{"prompt": "  def f(): ", "n": 2}]


@pytest.mark.parametrize(
    "body", ["a,fact,\nb,question,1\nc,fact,2\n", 'a,b,"Solve this.\n\nProblem\n\n1 + 1"\nc,d,e\n']
)
def test_a_cell_that_reads_like_a_columns_name_does_not_become_the_header(tmp_path, body):
    message = complaint(tmp_path / "t.csv", "text,kind,level\n" + body)
    assert message.startswith("t.csv:1: no column is clearly the prompt; the columns are 'text', 'kind'")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TEXT + "a, b,1,2,x\n", "5: cell 5, 'x', is under no column name"),
        (TEXT + "Exported on Monday\n", "5: the row has one cell and the header has 4"),
        (TEXT + "Total,8.5,4,\n\n", "5: the last row begins with 'Total'"),
        (TEXT + '"open,1,2,x\nb,1,2,x\n', "5: a quote that opens a cell is never closed"),
        (TEXT + '"Hi" she said,1,2,x\n', "5: a quote that opens a cell closes before its cell ends"),
        (TEXT + ",1,2,x\n", "5: prompt: the prompt is empty"),
        (TEXT + "a,1,many,x\n", "5: n: Input should be a valid integer"),
        ("prompt,Answer,answer\na,1,2\n", "1: two columns are named 'answer'"),
        (TEXT.encode("cp1252"), "2: not UTF-8 text"),
    ],
)
def test_what_is_in_doubt_stops_with_its_line_and_cause(tmp_path, content, expected):
    assert complaint(tmp_path / "t.csv", content).startswith(f"t.csv:{expected}")
