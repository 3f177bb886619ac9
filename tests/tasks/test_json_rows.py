import gzip
import json

import pytest

from rollout_worker.tasks import TaskFile, json_rows, reading
from tests.tasks.files import complaint, read

TEXT = '{"prompt": "é\u2028", "answer": 1, "data": {"level": 2}}\n{"prompt": "b", "task_id": 4, "n": null}\n'
ROWS = [json.loads(line) for line in TEXT.strip().split("\n")]
MEANT = [{"prompt": "é\u2028", "data": {"answer": 1, "level": 2}}, {"prompt": "b", "task_id": "4"}]
SAVED = {
    "plain": TEXT.encode(),
    "mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "utf-32 with no mark": TEXT.encode("utf-32-le"),
    "carriage returns": TEXT.replace("\n", "\r"),
    "joined": TEXT.replace("\n", " \n\n\ufeff"),
    "no last line end": TEXT.strip(),
    "gzip": gzip.compress(TEXT.encode()),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined arrays": "".join(json.dumps([row]) for row in ROWS),
}


@pytest.mark.parametrize("name", ["t.jsonl", "t.JSON", "t"])
@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved_and_named(tmp_path, name, way):
    assert read(tmp_path / name, SAVED[way]) == MEANT


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "x", "n": 0}', "n: Input should be greater than or equal to 1"),
        (b'{"prompt": [{"role": "human", "content": "x"}]}', "prompt.0.role: "),
        (b'{"prompt": "x", "answer": NaN}', "not valid JSON: NaN is not allowed; write null"),
        (b'{"prompt": "x", "answer": 1e999}', "not valid JSON: Number out of range"),
        (b'{"prompt": "\\ud800 and more"}', "not valid JSON"),
        (b'{"prompt": "x"\n{"prompt": "y"}', "not valid JSON: Expecting ',' delimiter at '{"),
        (b'{"prompt": "cut sho', "not valid JSON: Unterminated string"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000, "JSON is nested more than 64 deep", id="deep"),
        (b'"text"', "each row must be a JSON object"),
        (b'[{"prompt": "x"} {"prompt": "y"}]', "not valid JSON: a comma is missing"),
        (b'[{"prompt": "x"},', "the file ends inside the array that line 3 opens"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, expected):
    assert complaint(tmp_path / "t.jsonl", TEXT.encode() + line).startswith(f"t.jsonl:3: {expected}")


def test_a_fault_inside_an_indented_row_names_both_lines(tmp_path):
    message = complaint(tmp_path / "t.json", '[\n {\n  "prompt": "x",\n  "answer": five\n }\n]')
    assert message == "t.json:2: not valid JSON: Expecting value at 'five' on line 4"


def test_rows_and_lines_are_right_wherever_a_block_ends(tmp_path, monkeypatch):
    data = {"a": -1.5e-7, "b": [True, False, None], "c": '😀\\"' * 4}
    (path := tmp_path / "t.json").write_text(json.dumps([{"prompt": "x", **data}] * 3, indent=1))
    for size in range(1, 200):
        monkeypatch.setattr(reading, "_START_CHARS", size)
        monkeypatch.setattr(json_rows, "_BLOCK_CHARS", size)
        with TaskFile(path) as tasks:
            found = [(request.task_id, request.data) for _, request in tasks]
        assert found == [(f"t.json:{line}", data) for line in (2, 12, 22)]


def test_a_row_without_end_is_not_held_without_end(tmp_path):
    content = gzip.compress(b'{"prompt": "' + b"x" * 2**27, compresslevel=1)
    assert complaint(tmp_path / "t.json.gz", content).startswith("t.json.gz:1: the row is over 32 MiB")


TWO_TASKS = [{"question": "a", "answer": 1}, {"question": "b", "answer": 2}]
BY_COLUMN = {"question": {"0": "a", "1": "b"}, "answer": {"0": 1, "1": 2}}


@pytest.mark.parametrize(
    ("whole", "options", "advice"),
    [
        (BY_COLUMN, {}, 'orient="records"'),
        (BY_COLUMN, {"prompt_template": "Solve {question}"}, 'orient="records"'),
        ({"columns": ["question"], "index": [0], "data": [["a"]]}, {}, 'orient="records"'),
        ({"version": "1.1", "data": TWO_TASKS}, {}, "in a list under 'data'"),
        ({"rows": [{"Text": "a"}]}, {"prompt_column": "text"}, "in a list under 'rows'"),
        ({"prompt": "x", "n": 0, "shots": TWO_TASKS}, {}, "n: Input should be"),
    ],
)
def test_a_data_set_saved_as_one_object_is_told_from_a_row(tmp_path, whole, options, advice):
    assert advice in complaint(tmp_path / "t.json", json.dumps(whole), **options)


def test_a_row_may_hold_an_object_with_numbers_for_keys(tmp_path):
    row = {"doors": {"0": "red", "1": "blue"}, "prompt": "x"}
    assert read(tmp_path / "t.json", json.dumps(row)) == [{"prompt": "x", "data": {"doors": row["doors"]}}]
