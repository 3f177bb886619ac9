"""`run`, the feed and `doctor` find what would fail a task before any token is sampled for it."""

import asyncio
import json

import pytest

from rollout_worker.commands.doctor import examine
from rollout_worker.commands.run import run_tasks
from rollout_worker.config import load_config
from rollout_worker.errors import SetupError
from rollout_worker.service.task_checks import rows_to_check
from rollout_worker.tasks import Layout
from tests.support.fake_server import hang
from tests.support.harness import command, target, until, worker_here, write_config
from tests.tasks.files import jsonl, parquet

CODE = """
async def graded(completions, answer):
    return [float(reply[-1]["content"] == gold) for reply, gold in zip(completions, answer)]


async def tested(completions, tests):
    return [0.0] * len(completions)


class Game:
    async def reset(self, secret, level=1, **_):
        pass
"""
GRADED = {"graded": target("graded")}
GOOD = {"prompt": "short", "answer": "5", "n": 1}
LONG = {"prompt": "many words " * 3000, "answer": "5", "n": 1}
PICKY = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_SYSTEM = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]


@pytest.fixture
def configure(tmp_path, server):
    def configure(*rows, **sections):
        (tmp_path / "t.jsonl").write_text(jsonl(*rows))
        sections = {"rewards": GRADED, "tasks": {"t": {"path": "t.jsonl"}}} | sections
        return write_config(tmp_path, [server], CODE, scoring={"processes": 1}, **sections)

    return configure


async def run(config_path):
    folder = config_path.parent
    return await run_tasks(load_config(config_path), [folder / "t.jsonl"], folder / "out.jsonl", Layout())


def written(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.local_executor("on Ray, users' code and the servers' context are known only to the actors")
@pytest.mark.parametrize(
    ("rows", "sections", "words"),
    [
        ([GOOD, {"prompt": "q", "key": "5"}], {}, ["t.jsonl:2", "answer", "has 'key'", "--answer-column"]),
        ([GOOD], {"rewards": {"tested": target("tested")}}, ["t.jsonl:1", "'tested'", "tests"]),
        ([GOOD, GOOD | {"tools": ["search"]}], {}, ["t.jsonl:2", "tools: 'search' is not configured"]),
        ([GOOD | {"environment": "game"}], {"environments": {"game": target("Game")}}, ["needs 'secret'"]),
        (
            [{"prompt": "q", "environment": "game", "secret": 7}],
            {"environments": {"game": target("Game")}},
            ["If 'game' gives the only reward", '"rewards": []'],
        ),
        (
            [GOOD, GOOD | {"prompt": WITH_SYSTEM}],
            {"template": PICKY},
            ["t.jsonl:2: prompt", "no system role"],
        ),
        ([LONG, LONG], {}, ["t.jsonl:1: prompt", "the context holds 4096", "Shorten"]),
    ],
)
async def test_a_bad_task_stops_run_the_feed_and_doctor(configure, server, capsys, rows, sections, words):
    path = configure(*rows, **sections)
    with pytest.raises(SetupError) as by_run:
        await run(path)
    with pytest.raises(SetupError) as by_feed:
        async with worker_here(path):
            pass
    assert server.asks == []
    assert not await examine(load_config(path), 0)
    (by_doctor,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL tasks.t"))
    for message in (str(by_run.value), str(by_feed.value), by_doctor):
        assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("row", "words"), [({"answer": None}, "its answer is empty"), ({"solution": "No box."}, "'solution'")]
)
async def test_a_built_in_rewards_missing_gold_stops_run(configure, server, row, words):
    path = configure(GOOD, {"problem": "q", **row}, rewards={"exact": {"builtin": "exact_match"}})
    with pytest.raises(SetupError, match=rf"t\.jsonl:2: .*{words}.*--answer-column"):
        await run(path)
    assert server.asks == []


async def test_a_gold_that_cannot_be_read_stops_run_and_its_column_is_named(configure, server):
    row = {"prompt": "q", "reward_model": {"ground_truth": "the cell wall"}}
    path = configure(row, rewards={"right": {"builtin": "choice"}})
    with pytest.raises(SetupError, match=r"t\.jsonl:1: .*'the cell wall'.* of 'reward_model.ground_truth'"):
        await run(path)
    assert server.asks == []


@pytest.mark.local_executor("on Ray, the servers' context is known only to the actors")
async def test_one_long_prompt_is_warned_of_and_the_rest_run(configure, tmp_path, caplog):
    assert await run(configure(GOOD, LONG))
    assert [group["status"] for group in written(tmp_path)] == ["delivered", "failed"]
    assert f"1 of 2 checked tasks will fail. The first is {tmp_path}/t.jsonl:2: prompt" in caplog.text


@pytest.mark.local_executor("on Ray, users' code is known only to the actors")
async def test_a_feed_that_has_begun_goes_on_past_a_row_that_it_cannot_grade(configure, server, caplog):
    rows = GOOD, {"prompt": "q", "n": 1}
    async with worker_here(configure(*rows, rewards={"graded": target("position")})):
        await until(lambda: server.asks)
    async with worker_here(configure(*rows)):
        assert "tasks.t: 1 of 2 checked tasks will fail" in caplog.text


def test_a_large_file_is_checked_at_its_start_all_over_and_at_its_end():
    assert rows_to_check(3) == [0, 1, 2]
    rows = rows_to_check(1_000_000)
    assert (rows == sorted(set(rows)), rows[9_999], rows[-1], len(rows)) == (True, 9_999, 999_999, 10_990)


async def test_verls_shards_run_from_the_command_line_and_the_feed(configure, server, tmp_path):
    server.script = "5"
    for name, gold in (("a", "5"), ("b", "6")):
        row = {"prompt": [{"role": "user", "content": name}], "reward_model": {"ground_truth": gold}}
        (tmp_path / f"{name}.parquet").write_bytes(parquet(row | {"other": "5"}))
    path = configure(tasks={"t": {"path": ["a.parquet", "b*.parquet"], "n": 1}})
    async with worker_here(path) as worker:
        groups = (await worker.client.lease(2, min_groups=2)).groups
    assert {group.task_id: group.metrics["reward_mean"] for group in groups} == {
        "a.parquet:1": 1,
        "b.parquet:1": 0,
    }
    options = "--answer-column", "other", "--prompt-template", "Say {prompt.0.content}", "-o", "out.jsonl"
    assert (await command("run", "a.parquet", "b.parquet", *options, cwd=tmp_path))[0] == 0
    found = [(group["prompt"][0]["content"], group["metrics"]["reward_mean"]) for group in written(tmp_path)]
    assert found == [("Say a", 1), ("Say b", 1)]


async def test_run_stops_at_once_if_no_server_has_the_model(configure, server, tmp_path):
    server.models = ["the-real-name"]
    with pytest.raises(SetupError, match=r"the-real-name.*Nothing was sampled\. Check model\.name"):
        await run(configure(GOOD))
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("comes_back", [True, False])
async def test_run_says_when_its_only_server_is_lost_and_keeps_what_it_has(
    configure, server, tmp_path, capsys, comes_back
):
    server.script = lambda ask: hang() if "slow" in ask.text else "5"
    rollout = {"request_timeout_s": 600 if comes_back else 4}
    running = asyncio.create_task(run(configure(GOOD, GOOD | {"prompt": "slow"}, rollout=rollout)))
    await until(lambda: len(server.asks) >= 2 and (tmp_path / "out.jsonl").read_text())
    await server.stop()
    await until(lambda: "Start the server again, and the run goes on" in capsys.readouterr().err)
    if comes_back:
        server.script = "5"
        await server.start()
        assert await running
    else:
        with pytest.raises(SetupError, match=r"and run again with --resume\. 1 of 2 groups had finished"):
            await running
    assert [group["status"] for group in written(tmp_path)] == ["delivered"] * (1 + comes_back)
