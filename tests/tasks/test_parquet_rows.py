import datetime
import decimal
import gzip
import json
import sys

import pyarrow
import pytest

from tests.tasks.files import complaint, parquet, read


def schema(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def test_the_nulls_that_pad_messages_schemas_and_data_are_dropped(tmp_path):
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    chat = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": "1"}]
    other = [{"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"q": "x"}}}]}]
    first = {"prompt": chat, "sampling": {"top_k": 3}, "data": {"goal": {"a": 1}}}
    second = {"prompt": other, "sampling": {"temperature": 0.5}, "data": {"goal": {"b": 2}}, "n": 2}
    content = parquet(
        first | {"tools": [schema("add", a={"type": "integer"})]},
        second | {"tools": [{"name": "find"}, schema("add", b={"type": "string"})]},
    )
    assert read(tmp_path / "t.parquet", content) == [
        first | {"tools": ["add"]},
        second | {"tools": ["find", "add"]},
    ]


def test_tools_kept_as_a_json_string_are_read_as_tools(tmp_path):
    content = parquet(prompt=["a", "b", "c"], tools=[json.dumps([schema("add")]), "[]", None])
    assert [row.get("tools") for row in read(tmp_path / "t.parquet", content)] == [["add"], [], None]


def test_arrows_types_become_those_of_json(tmp_path):
    content = parquet(
        prompt=pyarrow.array(["a"]).dictionary_encode(),
        day=[datetime.date(2024, 2, 1)],
        at=[[datetime.datetime(2024, 2, 1, 9, 30)]],
        price=[decimal.Decimal("1.50")],
        raw=[b"text"],
        counts=pyarrow.array([[(1, 2)]], pyarrow.map_(pyarrow.int8(), pyarrow.int8())),
        pair=pyarrow.array([[1, 2]], pyarrow.list_(pyarrow.int8(), 2)),
        info=pyarrow.array(['{"a": null}'], pyarrow.json_()),
        n=[4.0],
        __index_level_0__=[17],
    )
    data = {"day": "2024-02-01", "at": ["2024-02-01T09:30:00"], "price": "1.50", "raw": "text"}
    data |= {"counts": {"1": 2}, "pair": [1, 2], "info": {"a": None}}
    assert read(tmp_path / "t.parquet", content) == [{"prompt": "a", "n": 4, "data": data}]


def test_parquet_is_known_by_its_content_even_inside_gzip(tmp_path):
    assert read(tmp_path / "t.pq.gz", gzip.compress(parquet(prompt=["a"]))) == [{"prompt": "a"}]


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [(1.0, float("nan"), "nan is not allowed"), (b"ok", b"\x89PNG", "holds bytes that are not text")],
)
def test_a_bad_row_is_named_by_its_number(tmp_path, good, bad, expected):
    content = parquet(prompt=["a"] * 700, x=[good] * 699 + [bad])
    assert complaint(tmp_path / "t.parquet", content).startswith(f"t.parquet:700: x: {expected}")


def test_a_file_that_was_cut_short_is_named(tmp_path):
    message = complaint(tmp_path / "t.parquet", parquet(prompt=["a"])[:-20])
    assert message.startswith("t.parquet: cannot be read as Parquet: ")


def test_without_pyarrow_the_extra_is_named(tmp_path, monkeypatch):
    content = parquet(prompt=["a"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert complaint(tmp_path / "t.parquet", content).endswith("pip install '.[parquet]'")
