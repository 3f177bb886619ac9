import asyncio
import gzip
import json
import signal

import pytest

from rollout_schemas import RolloutGroup, from_json, to_samples
from tests.support.fake_server import hang, http_error, tool_call
from tests.support.harness import ADD, COMMAND, assert_exact, command, until, write_config
from tests.tasks.files import parquet, table

ROWS = [
    {"prompt": "slow é", "answer": "5", "n": 2},
    {
        "prompt": [{"role": "user", "content": "quick"}],
        "data": {"answer": "6"},
        "task_id": 7,
        "n": 3,
        "tools": None,
    },
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def run(tmp_path, server):
    async def run(tasks=LINES, /, *arguments, **config):
        write_config(tmp_path, [server], **config)
        (tmp_path / "tasks.jsonl").write_bytes(tasks if isinstance(tasks, bytes) else tasks.encode())
        return await command("run", "tasks.jsonl", "--out", "out/groups.jsonl", *arguments, cwd=tmp_path)

    return run


def written(tmp_path):
    return [
        from_json(line, RolloutGroup) for line in (tmp_path / "out/groups.jsonl").read_bytes().splitlines()
    ]


async def test_run_writes_groups_in_the_tasks_order_and_prints_a_summary(run, server, tmp_path):
    async def script(ask):
        if "slow" in ask.text:
            await until(lambda: len(server.served) >= 6)
        return tool_call("add", a=2, b=3) if ask.turn == 0 else "5"

    server.script = script
    code, output = await run(tools=ADD, rewards={"exact": {"builtin": "exact_match"}})

    groups = written(tmp_path)
    assert [(group.task_id, group.data, group.metrics["reward_mean"]) for group in groups] == [
        ("tasks.jsonl:1", {"answer": "5"}, 1),
        ("7", {"answer": "6"}, 0),
    ]
    assert_exact([sample for group in groups for sample in to_samples(group)], server)
    assert code == 0 and groups[0].format_version == 1
    for expected in (
        "2/2",
        "2 delivered",
        "5 completed",
        "0.400",
        "5 (0 failed)",
        f"{server.served_tokens} tokens",
    ):
        assert expected in output
    assert not (tmp_path / "rollout-data").exists()


async def test_a_table_with_a_named_prompt_column_is_rolled_out_and_scored(server, tmp_path):
    server.script = "18"
    write_config(tmp_path, [server], rewards={"exact": {"builtin": "exact_match"}})
    rows = [{"Text": f"q{answer}", "Answer": f"So; it is\n#### {answer}"} for answer in (18, 19)]
    (tmp_path / "t.csv").write_text("My tasks\n" + table(*rows, delimiter=";"))
    code, _ = await command("run", "t.csv", "--prompt-column", "text", "-o", "out/groups.jsonl", cwd=tmp_path)
    found = [
        (group.task_id, group.prompt[0]["content"], group.metrics["reward_mean"])
        for group in written(tmp_path)
    ]
    assert (code, found) == (0, [("t.csv:3", "q18", 1), ("t.csv:5", "q19", 0)])


async def test_run_does_not_start_the_configs_feed(run, server):
    assert (await run(LINES, tasks={"fed": {"path": "tasks.jsonl"}}))[0] == 0
    assert len(server.asks) == 5


async def test_more_tasks_than_may_be_pending_all_run(run, tmp_path):
    tasks = "".join(json.dumps({"prompt": str(number), "n": 1}) + "\n" for number in range(40))
    assert (await run(tasks, server={"max_pending_groups": 3}))[0] == 0
    assert [group.prompt[0]["content"] for group in written(tmp_path)] == [
        str(number) for number in range(40)
    ]


async def test_a_run_in_which_nothing_is_scored_fails_and_says_why(run, server, tmp_path):
    server.script = lambda _: http_error(404, "[/bold] no such model")
    code, output = await run()
    assert (code, [group.status for group in written(tmp_path)]) == (1, ["failed"] * 2)
    assert "Unscored (5)" in output and "[/bold] no such model" in output


@pytest.mark.parametrize(
    ("tasks", "complaint"),
    [
        (LINES + '\n{"prompt": "x",}', "tasks.jsonl:4: "),
        (
            LINES + '{"prompt": "x", "rewards": ["positon"]}',
            "tasks.jsonl:3: rewards: 'positon' is not configured; did",
        ),
        ('{"prompt": "x", "group_id": "a"}\n' * 2, "tasks.jsonl:2: group_id 'a' is also on tasks.jsonl:1"),
        pytest.param(
            parquet(prompt=["a", "b"], tools=[[], [{"type": "function", "function": {"name": "search"}}]]),
            "tasks.jsonl:2: tools: 'search' is not configured",
            id="a schema of an unknown tool",
        ),
        ("\n", "tasks.jsonl holds no task"),
    ],
)
async def test_a_bad_row_is_named_before_anything_runs_or_is_overwritten(
    run, server, tmp_path, tasks, complaint
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/groups.jsonl").write_text("earlier work")
    code, output = await run(tasks)
    assert (code, server.asks, (tmp_path / "out/groups.jsonl").read_text()) == (2, [], "earlier work")
    assert complaint in output and "Traceback" not in output


async def test_the_task_file_is_not_overwritten(run, tmp_path):
    code, output = await run(gzip.compress(LINES.encode()), "--out", "./tasks.jsonl")
    assert (code, gzip.decompress((tmp_path / "tasks.jsonl").read_bytes())) == (2, LINES.encode())
    assert "is the task file" in output


async def test_ctrl_c_keeps_the_groups_that_have_finished(server, tmp_path):
    server.script = lambda ask: hang() if "slow" in ask.text else "6"
    write_config(tmp_path, [server], server={"log_level": "info"})
    (tmp_path / "tasks.jsonl").write_text(LINES)
    arguments = "run", "tasks.jsonl", "--out", "out/groups.jsonl"
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *arguments, cwd=tmp_path, stderr=asyncio.subprocess.PIPE
    )
    await process.stderr.readuntil(b"group finished")
    await asyncio.sleep(1)
    process.send_signal(signal.SIGINT)
    _, errors = await process.communicate()
    assert (process.returncode, [group.task_id for group in written(tmp_path)]) == (130, ["7"])
    assert b"Traceback" not in errors


async def test_init_writes_files_that_run_and_overwrites_none(server, tmp_path):
    code, output = await command("init", "my run", cwd=tmp_path)
    assert (code, "'my run/tasks.jsonl' --config 'my run/worker.toml'" in output) == (0, True)
    write_config(tmp_path / "other")
    server.script = "5"
    environ = {"ROLLOUT_BACKENDS__0__URL": server.url, "ROLLOUT_MODEL__TOKENIZER": "../other/tokenizer"}
    code, output = await command(
        "run", "tasks.jsonl", "-o", "../out/groups.jsonl", cwd=tmp_path / "my run", environ=environ
    )
    assert [group.metrics["reward_mean"] for group in written(tmp_path)] == pytest.approx(
        [1.198, 1.198, 0.198, 0.198]
    )

    (tmp_path / "my run/rewards.py").write_text("mine")
    (tmp_path / "my run/worker.toml").unlink()
    code, output = await command("init", "my run", cwd=tmp_path)
    assert (code, (tmp_path / "my run/rewards.py").read_text()) == (2, "mine")
    assert not (tmp_path / "my run/worker.toml").exists()


async def test_with_no_config_the_way_to_one_is_shown(tmp_path):
    assert await command("serve", cwd=tmp_path) == (
        2,
        "error: there is no worker.toml here; pass --config, or write one with `rollout-worker init`\n",
    )


async def test_the_summary_says_why_a_tool_failed(run, server, tmp_path):
    (tmp_path / "broken.py").write_text('def hint() -> str:\n    """Help."""\n    raise KeyError("secret")\n')
    server.script = lambda ask: tool_call("hint") if ask.turn == 0 else "5"
    tools = {"hint": {"target": "broken.py:hint"}}
    code, output = await run(tools=tools, rewards={"exact": {"builtin": "exact_match"}})

    assert code == 0 and "timed out (5)" in output and "hint: Error: KeyError: 'secret'" in output
