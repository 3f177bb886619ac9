import gzip
import json

import pytest
from typer.testing import CliRunner

from rollout_schemas import to_json
from rollout_worker.cli import app
from tests.support.harness import SHARED, needs_shared, target

GYM = SHARED / "data" / "nemo-gym"
ROWS = [
    {"question": "2 + 3?", "level": 1, "hard": False, "code": "007", "tags": ["a", "b"]},
    {"question": "42", "level": 2.5, "hard": True, "code": "008", "tags": ["a"]},
]
AS_CSV = (
    'Question;level;hard;code;tags\r\n2 + 3?;1;FALSE;007;"[""a"", ""b""]"\r\n42; 2.5;TRUE;008;[\'a\']\r\n'
)


def stats(path, *options, **runner):
    return CliRunner(**runner).invoke(app, ["stats", str(path), *options])


def figures(path, *options):
    result = stats(path, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def jsonl(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@needs_shared
@pytest.mark.parametrize("name", ["example_multi_step", "example_session_state_mgmt", "workplace_assistant"])
def test_each_figure_equals_nemo_gyms(name):
    published = json.loads((GYM / name / "example_metrics.json").read_text())
    expected = {key: value for key, value in published.items() if isinstance(value, dict)}
    expected["Number of examples"] = published["Number of examples"]
    ours = figures(GYM / name / "example.jsonl")

    assert len(expected) >= 7
    assert {key: ours[key] for key in expected} == expected


@needs_shared
def test_nemo_gyms_rollouts_give_pass_at_1_and_nested_figures():
    path = GYM / "workplace_assistant" / "example_rollouts.jsonl"
    rewards = [json.loads(line)["reward"] for line in path.read_text().splitlines()]
    ours = figures(path)

    assert ours["Details"]["pass_at_k"]["values"] == [{"k": 1, "pass": rewards.count(1) / 5, "tasks": 5}]
    assert ours["response.usage.output_tokens"]["Total # non-null values"] == 5


def test_a_requests_figures_follow_nemo_gyms_definitions(tmp_path):
    user, system = {"role": "user", "content": "a  b\nc"}, {"role": "system", "content": "é"}
    requests = [
        {"input": [system, user, {"type": "function_call"}, user], "tools": [], "temperature": 0.3333},
        {"input": "plain text", "tools": None},
        {"input": [system]},
    ]
    ours = figures(jsonl(tmp_path, [{"responses_create_params": item} for item in requests]))

    words = [len(json.dumps(item).split()) for item in requests]
    assert ours["Json-dumped number of words (proxy for token count)"]["Average"] == round(sum(words) / 3, 2)
    assert list(ours["Number of turns"].values()) == [2, 1.5, 1, 2, 0.707]
    assert list(ours["Number of tools"].values()) == [1, 0, 0, 0, 0]
    assert list(ours["Temperature"].values()) == [1, 0.333, 0.333, 0.333, 0]


async def test_our_own_rollouts(start_worker, tmp_path):
    code = "async def given(completions, values, **_): return values[0]"
    worker = await start_worker(
        code=code,
        rewards={"given": target("given")},
        scoring={"solved_at": 0.5},
        sampling={"temperature": 0.7},
    )
    groups = [await worker.roll_out(n=3, data={"values": item}) for item in ([0.5, 0, None], [0, 0, 0])]
    path = tmp_path / "rollouts.jsonl"
    path.write_bytes(b"".join(to_json(group) + b"\n" for group in groups))
    ours = figures(path)

    passes = ours["Details"]["pass_at_k"]
    assert (passes["unscored"], [item["pass"] for item in passes["values"]]) == (1, [0.25, 0.5, 0])
    assert (ours["Temperature"]["Average"], ours["Number of turns"]["Average"]) == (0.7, 1)
    tokens = sum(group.metrics["generated_tokens"] for group in groups)
    assert ours["completions.turns.generation_logprobs"]["Total # non-null values"] == tokens


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("array.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("packed.jsonl.gz", gzip.compress("\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"))),
        ("sheet.csv", AS_CSV.encode("utf-8-sig")),
    ],
)
def test_other_forms_of_a_file_give_the_same_figures(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert figures(tmp_path / name) == figures(jsonl(tmp_path, ROWS))


def test_the_prompts_column_can_be_named(tmp_path):
    path = jsonl(tmp_path, [{"ask": "one two three"}])

    assert figures(path)["Details"]["requests"]["words"] is None
    assert figures(path, "--prompt-column", "ask")["Details"]["requests"]["words"]["mean"] == 4
    assert "no row has a prompt in the column 'aks'" in stats(path, "--prompt-column", "aks").output


def test_a_key_does_not_replace_a_figure_of_the_same_name(tmp_path):
    ours = figures(jsonl(tmp_path, [{"Number of examples": 7, "Details": "x"}]))
    assert (ours["Number of examples"], ours['"Number of examples"']["Max"]) == (1, 7)
    assert ours['"Details"'] == {"unique_count": 1, "total_count": 1}


@pytest.mark.parametrize(("charset", "name", "bars"), [("utf-8", "é", "▄█"), ("ascii", r"\xe9", "=@")])
def test_the_table_shows_keys_as_text_and_names_mixed_types(tmp_path, charset, name, bars):
    rows = [{"[bold]é": n, "\x1b[2J": "x", "id": n or "zero", "task_id": "t", "reward": n} for n in (0, 1, 1)]
    result = stats(jsonl(tmp_path, rows), charset=charset)
    lines = [" ".join(line.replace("|", " ").split()) for line in result.output.splitlines()]

    assert "\x1b" not in result.output
    assert f"[bold]{name} 3 0.6667 0 1 0.5774 {bars}" in lines
    assert any("1 string, 2 number" in line for line in lines)
    assert any("pass@2" in line and "1.000" in line for line in lines)


def test_an_empty_file_has_no_examples(tmp_path):
    path = jsonl(tmp_path, [])
    assert (figures(path)["Number of examples"], stats(path).output) == (0, "0 examples\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, ": cannot be read"),
        ('{"a": 1}\n{"a": NaN}', ":2: not valid JSON"),
        ("{}\n{}\n3", ":3: each row"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, complaint):
    path = tmp_path / "rows.jsonl"
    if content:
        path.write_text(content)
    result = stats(path)
    assert result.exit_code == 2 and f"{path}{complaint}" in result.output


async def test_a_data_folder_stands_for_its_groups_and_not_for_the_run_log_in_it(start_worker, tmp_path):
    code = "async def given(completions, values, **_): return values[0]"
    worker = await start_worker(code=code, rewards={"given": target("given")})
    await worker.roll_out(n=4, data={"values": [1, 0, 0, 0]})
    (store,) = tmp_path.rglob("store.sqlite3")
    jsonl(store.parent, [{"step": 1, "reward": 1}] * 3)

    for path in (store.parent, store):
        details = figures(path)["Details"]
        assert (details["examples"], details["pass_at_k"]["values"][0]["pass"]) == (1, 0.25)
