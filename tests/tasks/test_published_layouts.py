import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_worker.errors import SetupError
from rollout_worker.tasks import Layout, TaskFile
from rollout_worker.tasks.prompt_template import PromptTemplate
from tests.support.harness import SHARED, needs_shared
from tests.tasks.files import complaint, jsonl, parquet, read, table

ASK = [{"role": "user", "content": "2 + 3?"}]
VERL = {
    "data_source": "openai/gsm8k",
    "prompt": ASK,
    "reward_model": {"style": "rule", "ground_truth": "5"},
    "extra_info": {"index": 0, "answer": "2 + 3 = 5\n#### 5"},
}
SHAREGPT = {"id": "a", "conversations": [{"from": "human", "value": "2 + 3?"}, {"from": "gpt", "value": "5"}]}
# What the first release stored for the two rows of the test that uses it.
RELEASED_FINGERPRINT = "3aa95c6b830e43e0fa763a8a889fd6e1a55189925be9f3ea6bf556b084e025f2"
BEGUN = [*ASK, {"role": "assistant", "content": "It is"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t"


@pytest.mark.parametrize(
    ("row", "prompt", "kept"),
    [
        (VERL, ASK, {"data_source", "reward_model", "extra_info"}),
        ({"prompt": ASK, "reward_model.ground_truth": "5"}, ASK, {"reward_model.ground_truth"}),
        ({"prompt": ASK, "label": "5"}, ASK, {"label"}),
        ({"messages": ASK, "label": "5"}, ASK, {"messages", "label"}),
        ({"problem": "2 + 3?", "solution": r"Not $\boxed{4}$, but $\boxed{5}$."}, "2 + 3?", {"solution"}),
        (SHAREGPT, ASK, {"id", "conversations"}),
        ({"messages": [*ASK, {"role": "assistant", "content": "So.\n#### 5"}]}, ASK, {"messages"}),
        ({"instruction": "2 + 3?", "input": "", "output": "5"}, ASK, {"instruction", "input", "output"}),
        (
            {"instruction": "Add.", "input": "2, 3", "output": "5"},
            [{"role": "user", "content": "Add.\n\n2, 3"}],
            {"instruction", "input", "output"},
        ),
    ],
)
@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_a_published_layout_gives_its_prompt_and_answer_and_keeps_its_columns(path, write, row, prompt, kept):
    (task,) = read(path, write(row))
    assert (task["prompt"], task["data"].pop("answer"), task["data"].keys()) == (prompt, "5", kept)


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"solution": r"$\boxed{\frac{1}{\sqrt{2}}}$"}, r"\frac{1}{\sqrt{2}}"),
        ({"solution": r"$\boxed{\left\{1\right.}$"}, r"\left\{1\right."),
        ({"solution": r"so $\boxed 9$."}, "9"),
        ({"solution": r"$x = \boxed{1}$ or $x = \boxed{-2}$."}, "1, -2"),
        ({"solution": r"\fbox{7}"}, "7"),
        ({"solution": r"\boxed{1"}, None),
        ({"solution": "def solve(): pass"}, None),
        ({"solution": r"\boxed{5}", "label": "algebra"}, None),
        ({"completion": "yes", "label": True}, None),
        ({"label": 0}, 0),
        ({"label": "5", "answer": "6"}, "6"),
        ({"label": "5", "answer": None}, "5"),
        ({"reward_model": {"ground_truth": {"target": ["a", "b"]}}}, {"target": ["a", "b"]}),
    ],
)
def test_an_answer_is_found_only_where_it_is_clear(path, row, answer):
    assert read(path, jsonl({"prompt": "q", **row}))[0]["data"].get("answer") == answer


@pytest.mark.parametrize("column", ["extra_info.answer", "Gold Value", "golds.1", "worked"])
@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_any_column_or_dotted_path_can_be_the_answer(path, write, column):
    row = VERL | {"Gold Value": "5", "golds": ["4", "5"], "worked": r"So \boxed{5}", "answer": "long text"}
    data = read(path, write(row), answer_column=column)[0]["data"]
    assert (data["answer"], data["original_answer"]) == ("5", "long text")


def test_a_wrong_answer_column_is_refused_with_the_paths_that_there_are(path):
    message = complaint(path, jsonl(VERL), answer_column="reward_model.truth")
    assert message.startswith("t:1: no column is named 'reward_model.truth'")
    assert "'reward_model.ground_truth'" in message


def test_a_sharegpt_row_keeps_its_system_message_calls_and_earlier_turns(path):
    call = {"name": "add", "arguments": {"a": 1}}
    turns = {"human": "Add.", "function_call": json.dumps(call), "observation": "1", "gpt": "1"}
    row = {"system": "Be brief.", "conversations": [{"from": k, "value": v} for k, v in turns.items()]}
    prompt = read(path, jsonl(row))[0]["prompt"]
    assert [message["role"] for message in prompt] == ["system", "user", "assistant", "tool"]
    assert prompt[2]["tool_calls"][0]["function"] == call


def test_an_alpaca_row_keeps_its_system_message_and_history(path):
    row = {"instruction": "c", "system": "s", "history": [["a", "b"]]}
    assert [message["content"] for message in read(path, jsonl(row))[0]["prompt"]] == ["s", "a", "b", "c"]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"from": "Alice", "value": "hi"}], "message 0 is from 'alice'; write one of"),
        ([{"from": "human"}], "message 0 has no `value`"),
        ([{"from": "human", "value": "hi"}, {"value": "hi"}], "message 1 has no `from`"),
        ([{"from": "gpt", "value": "hi"}], "there is no message before the reply"),
    ],
)
def test_a_conversation_in_doubt_is_refused(path, turns, expected):
    assert complaint(path, jsonl({"conversations": turns})).startswith(f"t:1: conversations: {expected}")


def test_dollys_context_is_in_the_prompt_and_a_quizs_choices_are_warned_of_once(path, caplog):
    (task,) = read(path, jsonl({"instruction": "Who?", "context": "Ann did.", "response": "Ann"}))
    assert (task["prompt"][0]["content"], task["data"]["answer"]) == ("Who?\n\nAnn did.", "Ann")
    read(path, jsonl({"question": "Ann or Bo?", "choices": ["Ann", "Bo"]}))
    assert caplog.messages == []
    read(path, jsonl(*[{"question": "Who?", "choices": ["Ann", "Bo"]}] * 2))
    advice = "--prompt-template '{question} (A) {choices.0} (B) {choices.1}'"
    assert [advice in message for message in caplog.messages] == [True]


def test_the_new_columns_capture_no_earlier_use(path, caplog):
    row = {"question": "q", "instruction": "i", "input": "x", "output": "o", "messages": BEGUN}
    assert read(path, jsonl(row))[0] == {"prompt": "q", "data": {k: row[k] for k in list(row)[1:]}}
    assert read(path, prompt_column="messages")[0]["prompt"] == BEGUN
    assert read(path, prompt_column="instruction")[0]["prompt"] == "i"
    assert "the column 'input' is not in the prompt" in caplog.text


def test_what_is_derived_from_columns_leaves_a_stored_feeds_fingerprint_alone(path):
    path.write_text(jsonl(VERL, {"prompt": BEGUN, "label": "5", "continue_final_message": True}))
    for layout in (Layout(), Layout(answer_column="prompt.0.content")):
        with TaskFile(path, layout) as tasks:
            assert tasks.fingerprint == RELEASED_FINGERPRINT


@pytest.mark.parametrize("write", [jsonl, table])
def test_a_begun_reply_is_continued_by_a_column_or_by_the_option(path, write):
    rows = [{"prompt": BEGUN, "continue_final_message": value} for value in (True, False, None)]
    path.write_text(write(*rows, {"prompt": ASK, "continue_final_message": True}))

    def continued(**layout):
        return [task.get("continue_final_message", False) for task in read(path, **layout)]

    assert continued() == [True, False, False, False]
    assert continued(continue_final_message=True) == [True, False, True, False]
    assert continued(data_columns=["continue_final_message"]) == [False] * 4
    assert all("continue_final_message" in task["data"] for task in read(path))


@pytest.mark.parametrize("write", [jsonl, table, parquet])
def test_a_template_builds_the_prompt_and_the_columns_stay(path, write):
    row = {"Context": "a {b}", "info": {"options": ["x", "y"]}, "answer": "#### 5"}
    template = r'{context} {info.options.1}? \boxed{} \boxed{{it}} {"a": {"b": 1}}'
    (task,) = read(path, write(row), prompt_template=template)
    assert task["prompt"] == r'a {b} y? \boxed{} \boxed{it} {"a": {"b": 1}}'
    assert (len(task["data"]), task["data"]["answer"]) == (3, "5")


@given(st.lists(st.sampled_from(["{a}", "{b}", "{{a}}", "{{}}", "{{{a}}}", " x", "\n"])), st.text(min_size=1))
def test_a_template_that_python_formats_gives_the_same_text(parts, value):
    source, row = "{a}" + "".join(parts), {"a": "!" + value, "b": 2}
    assert PromptTemplate(source).fill(row) == source.format(**row)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{questoin}", "t:1: prompt_template: no column is named 'questoin'; the columns are 'question'"),
        ("{{ question }}", "names no column"),
        (r"{question} Reply as \boxed{answer}.", r"For the word itself, write \boxed{{answer}}"),
        ("{chat}", "as in {chat.0.content}"),
        ("Solve {blank}", "t:1: blank: the prompt is empty"),
    ],
)
def test_a_template_in_doubt_is_refused(path, template, expected):
    row = {"question": "q", "answer": "5", "chat": ASK, "blank": None}
    assert expected in complaint(path, jsonl(row), prompt_template=template)


def test_a_template_and_a_prompt_column_exclude_each_other():
    with pytest.raises(SetupError, match="not both"):
        assert Layout(prompt_column="a", prompt_template="{a}").template


@needs_shared
def test_maths_solutions_give_the_published_answers(path):
    lines = (SHARED / "data/math500/test-first-250.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    answers = [row.pop("answer") for row in rows]
    assert [task["data"]["answer"] for task in read(path, jsonl(*rows))] == answers


@pytest.mark.parametrize("column", ["system", "system_prompt"])
def test_a_system_prompt_that_the_model_would_not_see_is_warned_of(path, caplog, column):
    read(path, jsonl({column: "Be brief.", "question": "Who?"}))
    assert f"the column {column!r} is not in the prompt" in caplog.text
