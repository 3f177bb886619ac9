import pytest

from rollout_schemas import RolloutGroup, from_json, to_samples

EXACT = {"exact": {"builtin": "exact_match"}}


async def post(worker, completions, **request):
    body = {"prompt": "2 + 2?", "data": {"answer": "4"}, "completions": completions, **request}
    return await worker.http.post("/v1/score", json=body)


async def test_text_is_scored_stored_and_never_leased(start_worker, server):
    worker = await start_worker(rewards=EXACT, scoring={"advantage": "dr_grpo"})
    completions = ["4", [{"role": "assistant", "content": "5"}], {"messages": "4", "truncated": True}, ""]
    group = from_json((await post(worker, completions, group_id="g")).content, RolloutGroup)

    assert [(item.reward, item.advantage) for item in group.completions] == [(1, 0.5), (0, -0.5)] * 2
    assert [item.stop_reason for item in group.completions] == ["completed"] * 2 + ["max_tokens", "completed"]
    assert (group.status, group.eval_only, to_samples(group), server.asks) == ("delivered", True, [], [])
    assert await worker.client.group("g") == group and (await worker.client.lease(wait_s=0)).groups == []
    assert from_json((await post(worker, completions, group_id="g")).content, RolloutGroup) == group
    assert (await post(worker, ["4", "4"], group_id="g")).status_code == 409
    assert await worker.metric("rollout_scoring_seconds_count") == 1


async def test_completions_with_ids_come_back_as_the_same_samples(start_worker):
    worker = await start_worker(
        rewards={"length": {"builtin": "length_penalty", "options": {"max_tokens": 10}}}
    )
    arrays = [
        {
            "input_ids": [1, 2, 3, 4, 5, 6],
            "completion_mask": [0, 1, 1, 0, 0, 1],
            "old_log_probs": [0, -1, -2, 0, 0, -3],
        },
        {"input_ids": [1, 7], "completion_mask": [0, 1], "old_log_probs": [0, -0.5]},
    ]
    group = await worker.client.score(
        {"prompt": "hi", "completions": [{"messages": "x", "model_version": 3, **item} for item in arrays]}
    )

    samples = to_samples(group)
    assert [{key: getattr(sample, key).tolist() for key in arrays[0]} for sample in samples] == arrays
    assert [(sample.metrics["reward"], sample.model_version) for sample in samples] == [(-0.3, 3), (-0.1, 3)]
    assert "counts token ids" in (await post(worker, ["4"])).json()["error"]["message"]


WHOLE = {"messages": "x", "input_ids": [1, 2], "completion_mask": [0, 1], "old_log_probs": [0, -1]}


@pytest.mark.parametrize(
    ("completions", "field"),
    [
        ([], "completions"),
        ([7], "completions.0"),
        ([[]], "completions.0"),
        (["x", WHOLE], "completions"),
        ([WHOLE | {"input_ids": [1]}], "completions.0"),
        ([WHOLE | {"completion_mask": [1, 1]}], "completions.0"),
        ([WHOLE | {"old_log_probs": [0, -9999]}], "completions.0.old_log_probs.1"),
    ],
)
async def test_a_completion_that_is_not_whole_is_refused(worker, completions, field):
    reply = await post(worker, completions)
    assert (reply.status_code, reply.json()["error"]["field"]) == (422, field)
