import itertools
import json
import random
import tracemalloc
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rollout_worker.cli import app
from rollout_worker.commands.compare_report import _Comparison, compare_runs
from rollout_worker.store.paired_tasks import RunTotals, TaskTotals


def group(task, rewards, prompt=None, answer="5", **fields):
    rollout = {"turns": [], "stop_reason": "completed", "truncated": False, "total_duration_s": 0}
    return {
        "group_id": "g", "task_id": task, "status": "delivered", "reason": None, "metrics": {},
        "prompt": [{"role": "user", "content": prompt or task}], "data": {"answer": answer}, "sampling": {},
        "completions": [rollout | {"reward": reward and -reward, "raw_reward": reward} for reward in rewards],
    } | fields  # fmt: skip


@pytest.fixture
def files(tmp_path):
    def files(*runs):
        paths = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
        for path, groups in zip(paths, runs, strict=True):
            path.write_text("".join(json.dumps(item) + "\n" for item in groups))
        return paths

    return files


def compare(paths, *flags):
    result = CliRunner().invoke(app, ["compare", *map(str, paths), *flags])
    return result.exit_code, result.output


def test_only_tasks_scored_in_both_runs_count_and_the_rest_are_reported(files):
    a = [group("[/up]", [0, 0]), group("same", [1, None]), group("same", [0]), group("down", [1, 1])]
    a += [group("gone", [1]), group("lost", [1]), group("other", [1])]
    b = [
        group("down", [1, 0], "reworded", sampling={"top_k": 1}),
        group("same", [0, 1]),
        group("[/up]", [1, 1]),
    ]
    b += [group("new", [0]), group("lost", [None]), group("other", [0], "another", "6")]
    a[0]["sampling"] = {"top_k": 2}
    paths = files(a, b)
    report = json.loads(compare(paths, "--json", "--top", "1")[1])

    figures = {"tasks": 3, "a": 1 / 2, "b": 2 / 3, "difference": 1 / 6, "higher": 1, "lower": 1, "same": 1}
    assert {key: report["reward"][key] for key in figures} == pytest.approx(figures)
    assert (report["format_version"], report["a"]["unscored"], report["b"]["unscored"]) == (1, 1, 1)
    assert {name: note["examples"] for name, note in report["notes"].items()} == {
        "only_a": ["gone"], "only_b": ["new"], "unscored": ["lost"], "different_task": ["other"],
        "changed_prompt": ["down"], "several_prompts": [],
    }  # fmt: skip
    assert [change["task"] for change in report["changed_most"]] == ["[/up]"]
    code, text = compare(paths)
    assert code == 0
    for expected in ("+0.167", "[/up]", "includes 0", "only in A: 1 ('gone')", "top_k is 2 in A, and 1 in B"):
        assert expected in text


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_solution(files):
    rng = random.Random(0)
    runs = [[[rng.random() < 0.3 for _ in range(n)] for _ in range(9)] for n in (5, 7)]
    paths = files(*([group(str(task), list(map(int, row))) for task, row in enumerate(run)] for run in runs))
    passes = compare_runs(*paths, False, 0)["pass_at"]
    assert list(passes) == ["1", "2", "4"]
    for (name, run), k in itertools.product(zip("ab", runs, strict=True), passes):
        draws = [any(draw) for row in run for draw in itertools.combinations(row, int(k))]
        assert passes[k][name] == pytest.approx(sum(draws) / len(draws))


def test_a_renamed_task_file_is_paired_by_prompt(files):
    paths = files([group("old:1", [0], "q")], [group("new:7", [1], "q")])
    code, text = compare(paths)
    assert code == 1 and "--by-prompt" in text
    code, text = compare(paths, "--by-prompt")
    assert code == 0 and "+1.000" in text and "no interval" in text


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 5)])
def test_the_interval_stays_within_what_the_rewards_allow(files, low, high):
    runs = [low, low, high, high], [high, high, low, high]
    paths = files(*([group(str(task), [reward]) for task, reward in enumerate(run)] for run in runs))
    report = compare_runs(*paths, False, 0)
    assert report["reward"]["interval"] == (low - high, high - low)
    assert report["pass_at"]["1"]["interval"] == (-1, 1)


def test_a_bad_or_empty_file_is_named(files):
    assert "b.jsonl holds no group" in compare(files([group("t", [1])], []))[1]
    code, text = compare(files([group("t", [1]), {"prompt": "a task"}], []))
    assert code == 2 and "a.jsonl:2: not a group" in text


@pytest.mark.parametrize(
    ("tasks", "n", "most"), [(5, 1, 1), (5, 8, 0.98), (10, 1, 1), (10, 4, 0.98), (30, 2, 0.97)]
)
def test_the_interval_covers_a_planted_difference_about_95_times_in_100(tasks, n, most):
    rng, trials, covered = random.Random(tasks * n), 600, 0
    run = RunTotals(Path(), lowest_reward=0, highest_reward=1)

    def totals(chance):
        solved = sum(rng.random() < chance for _ in range(n))
        return TaskTotals("", b"", b"", 1, n, solved, solved)

    for _ in range(trials):
        comparison = _Comparison(run, run, 0)
        for _ in range(tasks):
            chance = 0.8 * rng.betavariate(0.5, 0.5)
            comparison.add(totals(chance), totals(chance + rng.uniform(0, 0.2)))
        low, high = comparison.report()["reward"]["interval"]
        covered += low <= 0.1 <= high
    assert 0.93 <= covered / trials <= most


def test_memory_does_not_grow_with_the_tasks(files):
    paths = files(*([group(str(task), [reward]) for task in range(1500)] for reward in (0, 1)))
    compare_runs(*paths, False, 10)
    tracemalloc.start()
    try:
        report = compare_runs(*paths, False, 10)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report["reward"]["higher"] == 1500 and peak_bytes < 100_000
