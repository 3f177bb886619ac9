import gzip
import re

import pytest

from rollout_worker.errors import SetupError
from rollout_worker.tasks import TaskFile

TEXT = '{"prompt": "é\u2028", "answer": 1, "data": {"level": 2}}\n{"prompt": "b", "task_id": 4, "n": null}\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t.jsonl").write_bytes(content)
        with TaskFile(tmp_path / "t.jsonl") as tasks:
            return [(request.prompt, request.data) for _, request in tasks]

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n\n\ufeff").encode(),
        TEXT.strip().encode(),
        gzip.compress(TEXT.encode()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [("é\u2028", {"answer": 1, "level": 2}), ("b", {})]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "x", "n": 0}', "n: Input should be greater than or equal to 1"),
        (b'{"prompt": [{"role": "human", "content": "x"}]}', "prompt.0.role: "),
        (b'{"prompt": "x", "answer": NaN}', "JSON is malformed"),
        (b'{"answer": 1}', "prompt"),
        (b'"text"', "found a str"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(read, line, complaint):
    with pytest.raises(SetupError, match=re.escape(f"t.jsonl:3: {complaint}")):
        read(TEXT.encode() + line)
