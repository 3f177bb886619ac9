import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_schemas import GroupRequest
from rollout_schemas.requests import ScoreRequest
from rollout_worker.errors import Refusal
from rollout_worker.http_server import body_limits, body_reader
from tests.support.body_checks import EXAMPLES, check_body, new_admission
from tests.support.harness import until
from tests.support.large_bodies import ORDINARY, REFUSED


async def test_what_users_really_bring_is_accepted(start_worker):
    worker = await start_worker(server={"max_pending_groups": 5000})
    for case in ORDINARY:
        if case.status == 202:
            await worker.http.post("/v1/pause")
        assert (await worker.http.post(**case.request())).status_code == case.status, case.name


async def test_a_costly_body_is_refused_with_its_cause_and_nothing_is_stored(worker):
    for case in REFUSED:
        if "31 MiB" in case.name:
            continue  # the benchmark sends these
        reply = await worker.http.post(**case.request())
        assert (reply.status_code, case.says in reply.text) == (case.status, True), (case.name, reply.text)
        assert len(reply.content) < 1000, case.name
    assert await worker.metric("rollout_pending_groups") == 0


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (GroupRequest, {"prompt": [1] * 5000}),
        (GroupRequest, {"prompt": [{"role": "user", "content": [1] * 5000, "tool_calls": [1] * 5000}]}),
        (GroupRequest, {"prompt": "hi", "tools": [1] * 5000, "rewards": [1] * 5000}),
        (GroupRequest, {"prompt": "hi", "sampling": dict.fromkeys(map(str, range(5000)))}),
        (ScoreRequest, {"prompt": "hi", "completions": [{"messages": "a", "input_ids": [-1] * 5000}] * 500}),
    ],
)
def test_validation_does_not_collect_an_error_for_each_bad_item(model, body):
    with pytest.raises(ValueError, match="validation error") as raised:
        model.model_validate(body)
    assert raised.value.error_count() <= 100


TEXTS = st.text('\\"[{,1a')
JSON = st.recursive(
    st.integers(-9, 9) | st.floats(-1, 1) | TEXTS,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
)


def weight_of(value):
    if isinstance(value, dict):
        return 4 + sum(7 + weight_of(item) for item in value.values())
    if isinstance(value, list):
        return 4 + sum(1 + weight_of(item) for item in value)
    return 6 * isinstance(value, str)


@given(JSON)
def test_the_weight_is_that_of_the_parsed_value_whatever_its_strings_hold(value):
    text = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_limits, "MAX_WEIGHT", weight_of(value))
        body_limits.BodyWeight().add_json(text)
        patch.setattr(body_limits, "MAX_WEIGHT", weight_of(value) - 1)
        with pytest.raises(Refusal, match="weighs over"):
            body_limits.BodyWeight().add_json(text)


async def test_stalled_uploads_hold_bounded_memory_and_never_block_a_lease_or_an_ack(worker, monkeypatch):
    monkeypatch.setattr(body_reader, "MAX_ARRIVING_BYTES", 1_000_000)
    go_on = asyncio.Event()

    async def stalling():
        yield b" " * 1_000_000
        await go_on.wait()

    async def large_call():
        return await worker.http.post("/v1/resume", content=b" " * 100_000)

    async def is_full():
        return (await large_call()).status_code == 503

    async def stalled_call():
        while (await worker.http.post("/v1/resume", content=stalling())).status_code != 200:
            pass

    stalled = asyncio.create_task(stalled_call())
    await until(is_full)
    group_id = await worker.submit()
    assert (await worker.client.ack(await worker.client.lease())).group_ids == [group_id]
    assert (await large_call()).headers["retry-after"] == "2"
    go_on.set()
    await stalled
    assert (await large_call()).status_code == 200


def test_each_of_the_fuzzers_examples_of_a_group_is_admitted_and_survives_both_wire_forms():
    admitted = [len(check_body(json.dumps(example).encode(), new_admission())) for example in EXAMPLES]
    assert admitted == [1] * 7 + [0] * 2


def test_the_fuzzer_takes_a_request_with_no_reward_or_an_unknown_name_as_a_refusal():
    for fields in ({"rewards": []}, {"agent": "a"}, {"teacher": "a"}):
        assert check_body(json.dumps({"prompt": "hi", **fields}).encode(), new_admission()) == []
