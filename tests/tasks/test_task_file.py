import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_worker.tasks import TaskFile
from tests.tasks.files import complaint, jsonl, parquet, read, table

WRITERS = {
    "t.jsonl": jsonl,
    "t.json": lambda *rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "t.csv": table,
    "semicolons.csv": lambda *rows: table(*rows, delimiter=";"),
    "t.tsv": lambda *rows: table(*rows, delimiter="\t"),
    "t.parquet": parquet,
}
# In a table, a carriage return is a line ending.
LETTERS = st.sampled_from(",;\t|\"'\n []{}#\\") | st.characters(codec="utf-8", exclude_characters="\r")
TEXT = st.text(LETTERS, min_size=1, max_size=20).filter(str.strip)
MESSAGES = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": TEXT}), min_size=1, max_size=2)
OWN_FIELDS = {
    "n": st.integers(1, 1024),
    "tools": st.lists(st.sampled_from(["add", "find"])),
    "sampling": st.fixed_dictionaries({"temperature": st.floats(0, 2)}, optional={"seed": st.integers(0, 9)}),
}


def rows_with(prompts):
    row = st.fixed_dictionaries({"prompt": prompts, "answer": TEXT}, optional=OWN_FIELDS)
    return st.lists(row, min_size=1, max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    rows_with(TEXT) | rows_with(MESSAGES), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans()
)
def test_rows_written_in_any_format_are_read_back_the_same(tmp_path_factory, rows, encoding, is_gzipped):
    folder, fingerprints = tmp_path_factory.mktemp("formats"), set()
    meant = [
        {k: v for k, v in row.items() if k != "answer"} | {"data": {"answer": row["answer"]}} for row in rows
    ]
    for name, write in WRITERS.items():
        content = write(*rows)
        content = content.encode(encoding) if isinstance(content, str) else content
        assert read(folder / name, gzip.compress(content) if is_gzipped else content) == meant
        with TaskFile(folder / name) as tasks:
            fingerprints.add(tasks.fingerprint)
    assert len(fingerprints) == 1


def test_any_task_can_be_had_by_position_even_after_the_file_has_gone(tmp_path):
    (path := tmp_path / "t.jsonl").write_text("\n" + jsonl(*({"prompt": f"q{i}"} for i in range(100))))
    with TaskFile(path, spool_dir=tmp_path) as tasks:
        path.unlink()
        assert (len(tasks), list(tmp_path.iterdir())) == (100, [])
        assert [tasks[i].request.prompt for i in (57, 0, -1)] == ["q57", "q0", "q99"]
        assert (tasks[3].place, tasks[3].request.task_id) == (f"{path}:5", "t.jsonl:5")
        assert tasks[3].request.model_fields_set == {"prompt", "task_id"}
        with pytest.raises(IndexError):
            tasks[100]


def test_the_fingerprint_changes_with_a_value_and_with_the_order(tmp_path):
    first, second, fingerprints = {"prompt": "a", "answer": 1}, {"prompt": "b"}, set()
    for rows in [first, second], [second, first], [first | {"answer": 2}, second], [first]:
        (tmp_path / "t").write_text(jsonl(*rows))
        with TaskFile(tmp_path / "t") as tasks:
            fingerprints.add(tasks.fingerprint)
    assert len(fingerprints) == 4


@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_a_pipe_can_be_read(write):
    content, (out_end, in_end) = write({"prompt": "a", "n": 2}), os.pipe()
    with os.fdopen(out_end, "rb"):
        with os.fdopen(in_end, "wb") as pipe:
            pipe.write(content if isinstance(content, bytes) else content.encode())
        assert read(Path(f"/dev/fd/{out_end}")) == [{"prompt": "a", "n": 2}]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "t: cannot be read: No such file or directory"),
        ("", "t holds no task"),
        ("[]", "t holds no task"),
        ("prompt,answer\n", "t holds no task"),
        (b"PK\x03\x04", "t is a zip archive or an Excel workbook"),
        ("version https://git-lfs.github.com/spec/v1\n", "t is only a Git LFS pointer"),
        (gzip.compress(b'{"prompt": "a"}\n', mtime=0)[:-6], "t: cannot be read: Compressed file ended"),
    ],
)
def test_a_file_that_gives_no_tasks_says_why(tmp_path, content, expected):
    assert complaint(tmp_path / "t", content).startswith(expected)


def test_a_spool_folder_that_cannot_be_written_is_named(tmp_path):
    message = complaint(tmp_path / "t", jsonl({"prompt": "a"}), spool_dir=tmp_path / "gone")
    assert message == f"t: its tasks cannot be copied to {tmp_path / 'gone'}: No such file or directory"


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize(
    ("ending", "rows", "prompt_chars", "file_mb", "max_added_mb"),
    [("json", 20_000, 500, 16, 3), ("csv", 20_000, 500, 16, 3), ("parquet", 70_000, 2000, 160, 80)],
)
def test_a_file_is_indexed_in_far_less_memory_than_its_size(
    ending, rows, prompt_chars, file_mb, max_added_mb
):
    arguments = "--rows", str(rows), "--prompt-chars", str(prompt_chars), "--formats", ending
    command = sys.executable, "-m", "benchmarks.task_index", *arguments
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert (figures["rows"], figures["file_mb"]) == (rows, pytest.approx(file_mb, rel=0.1))
    assert figures["added_memory_mb"] < max_added_mb
