import itertools
import json
import statistics
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollout_metrics.aggregates.keys import MAX_KEYS_IN_OBJECT
from rollout_metrics.aggregates.numbers import MAX_BINS, Numbers
from rollout_metrics.aggregates.passes import pass_at_k
from rollout_worker.tasks.aggregating import aggregate_rows


def numbers_of(*batches):
    numbers = Numbers()
    for batch in batches:
        numbers.add(np.array(batch, np.float64))
    return numbers.report()


def passes_of(rows):
    return {item["k"]: item["pass"] for item in aggregate_rows(rows)["pass_at_k"]["values"]}


def batches_of(values):
    return st.lists(st.lists(values, min_size=1, max_size=30), min_size=1, max_size=4)


@given(batches_of(st.floats(-1e12, 1e12) | st.integers(-300, 300).map(lambda n: n / 100)))
@example([[n / 10 for n in range(30)], [1e6], [-0.3]])
def test_batches_give_the_figures_of_the_whole(batches):
    values, report = list(itertools.chain(*batches)), numbers_of(*batches)

    slack = 1e-12 * max(map(abs, values))
    assert (report["count"], report["min"], report["max"]) == (len(values), min(values), max(values))
    assert report["mean"] == pytest.approx(statistics.fmean(values), abs=slack)
    assert report["std"] == pytest.approx(statistics.stdev(values) if values[1:] else 0, abs=slack)
    assert len(report["histogram"]) <= MAX_BINS
    assert sum(item["count"] for item in report["histogram"]) == len(values)
    for item in report["histogram"]:
        assert item["count"] == sum(v == item["low"] or item["low"] < v < item["high"] for v in values)


@given(batches_of(st.floats(allow_nan=False, allow_infinity=False)))
@example([[sys.float_info.max, -sys.float_info.max]])
@example([[n * 5e-324 for n in range(30)]])
@example([[sys.float_info.max * (1 - n * 2**-52) for n in range(30)], [-sys.float_info.max]])
@pytest.mark.filterwarnings("error")
def test_extreme_numbers_give_finite_figures(batches):
    report = json.loads(json.dumps(numbers_of(*batches), allow_nan=False))
    assert sum(item["count"] for item in report["histogram"]) == sum(map(len, batches))
    assert report["min"] <= report["mean"] <= report["max"]


def test_a_large_offset_does_not_drown_the_deviation():
    assert numbers_of([1e15 + 1, 1e15 + 2], [1e15 + 3])["std"] == pytest.approx(1)


def test_bins_have_round_edges():
    histogram = numbers_of([n / 100 for n in range(100)])["histogram"]
    assert histogram == [{"low": n / 20, "high": (n + 1) / 20, "count": 5} for n in range(20)]


def test_keys_are_found_at_any_depth_and_in_any_row():
    keys = aggregate_rows(
        [
            {
                "meta": {"level": 1, "ok": True},
                "steps": [{"name": "a"}, {"name": "b"}],
                "grid": [[1, 2], [3]],
            },
            {"meta": {"level": 3, "ok": False}, "steps": [{"name": "a"}], "late": None},
            {"meta.level": 5},
        ]
    )["keys"]

    assert list(keys) == ["meta.level", "meta.ok", "steps.name", "grid", "late"]
    assert [keys[name]["numbers"]["mean"] for name in ("meta.level", "meta.ok", "grid")] == [3, 0.5, 2]
    assert keys["steps.name"]["strings"] == {"count": 3, "unique": 2, "is_estimate": False}
    assert keys["late"]["types"] == {"null": 1}


def test_mixed_types_are_reported_with_the_figures_of_each():
    values = [1, "2", None, 3.0, {"inner": 1}, ["x", 8]]
    keys = aggregate_rows({"a": value, "b": 1 if value else None} for value in values)["keys"]

    assert keys["a"]["types"] == {"number": 2, "string": 1, "null": 1, "object": 1, "list": 1}
    assert keys["a"]["item_types"] == {"string": 1, "number": 1}
    assert (keys["a"]["numbers"]["mean"], keys["a"]["strings"]["unique"]) == (4, 2)
    assert [key["is_mixed"] for key in keys.values()] == [True, False, False]


def test_a_number_that_no_float_holds_stays_out_of_the_figures():
    key = aggregate_rows([{"a": [2, 10**400]}, {"a": [4, float("nan")]}])["keys"]["a"]
    assert (key["item_types"], key["numbers"]["count"], key["numbers"]["mean"]) == ({"number": 4}, 2, 3)


KNOWN = "prompt tools sampling temperature responses_create_params input role completions reward raw_reward"
NAMES = st.sampled_from([*KNOWN.split(), "metrics", "num_scored", "num_solved", "_ng_task_index", "", "*"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "[1", "[{}]", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(NAMES, ANY_JSON, max_size=5), max_size=3))
@settings(max_examples=60)
def test_rows_of_any_shape_give_a_report(rows):
    assert json.loads(json.dumps(aggregate_rows(rows), allow_nan=False))["examples"] == len(rows)


def test_only_the_key_with_the_most_strings_becomes_an_estimate(monkeypatch):
    monkeypatch.setattr("rollout_metrics.aggregates.strings.MAX_HASHES", 4000)
    monkeypatch.setattr("rollout_metrics.aggregates.keys._BATCH_VALUES", 3000)
    rows = ({"many": f"text {n % 10_000}", "few": f"kind {n % 500}"} for n in range(20_000))
    keys = aggregate_rows(rows)["keys"]

    assert keys["few"]["strings"] == {"count": 20_000, "unique": 500, "is_estimate": False}
    assert keys["many"]["strings"] == {
        "count": 20_000,
        "unique": pytest.approx(1e4, 0.1),
        "is_estimate": True,
    }


def test_an_object_keyed_by_ids_leaves_room_for_later_keys():
    report = aggregate_rows([*({"by_id": {f"k{n}": n}} for n in range(5000)), {"late": 1}])

    assert report["has_pooled_keys"]
    assert report["keys"]["by_id.*"]["numbers"]["count"] == 5000 - MAX_KEYS_IN_OBJECT
    assert report["keys"]["late"]["numbers"]["count"] == 1


def test_beyond_the_limit_on_keys_every_value_is_still_counted(monkeypatch):
    monkeypatch.setattr("rollout_metrics.aggregates.keys.MAX_KEYS", 50)
    keys = aggregate_rows({f"a{n}": {f"b{n}": {"c" * 10_000: n}}} for n in range(200))["keys"]

    assert len(keys) <= 51 and max(map(len, keys)) < 300
    assert sum(key["numbers"]["count"] for key in keys.values() if key["numbers"]) == 200


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.data())
def test_pass_at_k_is_the_share_of_draws_that_hold_a_solution(solved, data):
    k = data.draw(st.integers(1, len(solved)))
    draws = list(itertools.combinations(solved, k))
    expected = Fraction(sum(map(any, draws)), len(draws))
    assert pass_at_k(len(solved), sum(solved), k) == pytest.approx(float(expected))


def group(task, *rewards, **more):
    return {"task_id": task, "prompt": "hi", "completions": [{"reward": item} for item in rewards], **more}


def test_unscored_completions_stay_out_of_pass_at_k():
    report = aggregate_rows([group("a", 1, 0, None, None), group("b", 0, 0, 0, 1), group("c", None)])

    assert report["pass_at_k"] == {
        "tasks": 2,
        "scored": 6,
        "unscored": 3,
        "is_estimate": False,
        "values": [
            {"k": 1, "pass": 0.375, "tasks": 2},
            {"k": 2, "pass": 0.75, "tasks": 2},
            {"k": 4, "pass": 1.0, "tasks": 1},
        ],
    }


def test_groups_of_one_task_are_pooled():
    assert passes_of([group("a", 1), group("b", 0), group("a", 0), group("b", 0)]) == {1: 0.25, 2: 0.5}


def test_solved_follows_the_raw_reward_and_the_groups_own_count():
    normalised = {"prompt": "hi", "completions": [{"reward": 1.4, "raw_reward": 0.5}]}
    assert passes_of([normalised]) == {1: 0}
    assert passes_of([group("a", 0.6, 0.1, metrics={"num_scored": 2, "num_solved": 1})])[1] == 0.5


def test_gym_rollouts_are_grouped_by_task_index_or_else_by_request():
    def row(text, reward, seed, **more):
        return {
            "responses_create_params": {"input": text, "metadata": {"seed": seed}},
            "reward": reward,
            **more,
        }

    by_request = [row("a", 1, 0), row("b", 0, 0), row("a", 0, 1), row("b", 0, 1)]
    by_index = [row("same", reward, 0, _ng_task_index=n % 2) for n, reward in enumerate([1, 0, 0, 0])]
    masked = row("same", 0, 0, _ng_task_index=0, mask_sample=True)

    assert passes_of(by_request) == passes_of([*by_index, masked]) == {1: 0.25, 2: 0.5}


def test_beyond_the_limit_on_tasks_a_sample_of_whole_tasks_is_followed(monkeypatch):
    monkeypatch.setattr("rollout_metrics.aggregates.passes.MAX_TASKS", 500)
    rows = ({"_ng_task_index": task, "reward": repeat} for repeat in (0, 1) for task in range(3000))
    report = aggregate_rows(rows)["pass_at_k"]

    assert report["is_estimate"] and report["tasks"] == pytest.approx(3000, rel=0.15)
    assert [item["pass"] for item in report["values"]] == [0.5, 1.0]


def test_tasks_have_no_pass_at_k():
    assert aggregate_rows([{"prompt": "hi", "reward": "math"}])["pass_at_k"] is None
