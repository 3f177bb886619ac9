import json

import pytest

from tests.support.harness import SHARED, needs_shared
from tests.tasks.files import complaint, jsonl, parquet, read, table

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's 2 + 3?"}]
WORKED = "2 * 9 = 18\n#### 18"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t"


@pytest.mark.parametrize(
    "cell", [json.dumps(CHAT), json.dumps(CHAT, indent=1), repr(CHAT), f"[{CHAT[0]}\n {CHAT[1]}]"]
)
def test_messages_in_a_cell_are_messages(path, cell):
    assert read(path, table({"prompt": cell, "n": 2})) == [{"prompt": CHAT, "n": 2}]


@pytest.mark.parametrize("text", ["[3, 1, 2]", '[{"id": 1}]', '[{"role": "admin"}] Is this valid JSON?'])
def test_a_prompt_that_only_resembles_messages_stays_text(path, text):
    assert read(path, table({"prompt": text, "n": 2})) == [{"prompt": text, "n": 2}]


@pytest.mark.parametrize(
    ("row", "column", "data"),
    [
        ({"question": "q", "answer": WORKED}, None, {"answer": "18"}),
        ({"Problem": "q", "Answer": "so #### -2,125.5\n"}, None, {"answer": "-2125.5"}),
        ({"text": "q", "answer": "#### 1,2"}, "TEXT", {"answer": "1,2"}),
        ({"text": "q", "answer": "#### Title\nText"}, "text", {"answer": "#### Title\nText"}),
        ({"question": "q", "prompt": "other"}, "question", {"prompt": "other"}),
        ({"prompt": "q", "question": "x", "answer": WORKED}, None, {"question": "x", "answer": WORKED}),
    ],
)
@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_the_prompt_is_the_named_or_the_usual_column_and_the_rest_is_data(path, write, row, column, data):
    assert read(path, write(row), prompt_column=column) == [{"prompt": "q", "data": data}]


@pytest.mark.parametrize(
    ("column", "problem"), [(None, "no column is clearly the prompt"), ("text", "no column is named 'text'")]
)
@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_without_a_clear_prompt_the_columns_and_the_option_are_listed(path, write, column, problem):
    message = complaint(path, write({"question": "a", "problem": "b"}), prompt_column=column)
    assert f"{problem}; the columns are 'question', 'problem'. Name one with --prompt-column" in message


@pytest.mark.parametrize(
    "tools",
    [
        ["add", "find"],
        "add, find",
        [{"type": "function", "function": {"name": "add"}}, {"name": "find", "function": None}],
        '[{"name": "add"}, "find"]',
        ['{"name": "add"}', '{"function": {"name": "find"}}'],
    ],
)
def test_tools_are_chosen_by_name_in_whatever_form_they_come(path, tools):
    assert read(path, jsonl({"prompt": "q", "tools": tools})) == [{"prompt": "q", "tools": ["add", "find"]}]


def test_cells_stay_text_save_for_the_requests_own_fields(path):
    row = {"prompt": "q", "task_id": "007", "max_turns": "3.0", "rewards": "a;b", "list": [1], "data.n": 5}
    row |= {"sampling": {"top_k": 2}, "sampling.temperature": 0.5, "sampling.stop": "END", "data": {"k": 1}}
    sampling = {"top_k": 2, "temperature": 0.5, "stop": ["END"]}
    assert read(path, table(row)) == [
        {"prompt": "q", "task_id": "007", "max_turns": 3, "rewards": ["a", "b"], "sampling": sampling}
        | {"data": {"list": "[1]", "n": "5", "k": 1}}
    ]


@pytest.mark.parametrize(
    ("column", "value"),
    [("n", 5000), ("data", "1 2 3"), ("environment", {"os": "linux"}), ("tools", [{"type": "web_search"}])],
)
def test_a_column_that_collides_with_a_field_is_refused_until_it_is_declared_data(path, column, value):
    message = complaint(path, jsonl({"question": "q", column: value}))
    assert message.startswith(f"t:1: {column}: ") and f"--data-column {column}" in message
    assert read(path, data_columns=[column]) == [{"prompt": "q", "data": {column: value}}]


def test_a_data_sets_n_that_passes_for_a_group_size_is_warned_of_once(path, caplog):
    read(path, jsonl({"prompt": "q", "n": 3}))
    assert caplog.messages == []
    assert read(path, jsonl(*[{"question": "q", "n": 3}] * 2)) == [{"prompt": "q", "n": 3}] * 2
    assert ["'n' sets the number of rollouts" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": None, "question": "q"}, "prompt: the prompt is empty"),
        ({"prompt": '[{"role": "user" "content": "x"}]'}, "prompt: not valid JSON"),
        ({"prompt": "q", "answer": 1, "data": {"answer": 2}}, "data.answer is given twice"),
        ({"prompt": "q", "completions": []}, "data: rename 'completions'"),
        ({"prompt": "q", "sampling.temprature": 1}, "sampling.temprature: unknown key; did you mean"),
    ],
)
def test_a_row_in_doubt_is_refused(path, row, expected):
    assert complaint(path, jsonl(row)).startswith(f"t:1: {expected}")


@needs_shared
def test_gsm8k_is_read_as_it_is_published():
    rows = read(SHARED / "data/gsm8k/test-first-400.jsonl")
    answers = [int(row["data"]["answer"]) for row in rows]
    assert (len(rows), answers[:2], 276_000 in answers) == (400, [18, 3], True)
    assert rows[1]["prompt"].startswith("A robe takes 2 bolts")
