import json

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_schemas import (
    PolicySpan,
    RolloutCompletion,
    RolloutGroup,
    TurnRecord,
    from_json,
    from_msgpack,
    to_json,
    to_msgpack,
    to_samples,
)
from rollout_schemas.codec import parse_untrusted_json


def turn(prompt, sampled, response=(), version=0):
    return TurnRecord(
        messages=[{"role": "assistant", "content": "é"}],
        prompt_ids=None if prompt is None else np.array(prompt, np.int32),
        generation_ids=np.array(sampled, np.int32),
        generation_logprobs=np.array([-token / 7 for token in sampled], np.float32),
        generation_duration_s=0.5,
        finish_reason="stop",
        policy_spans=[PolicySpan(0, len(sampled), version)],
        tool_response_ids=np.array(response, np.int32),
    )


def group_of(*turns, status="ready", reward=1.0, data=None):
    completion = RolloutCompletion(
        turns=list(turns), stop_reason="completed", truncated=False, total_duration_s=1.0,
        rewards={"a": reward, "skipped": None}, reward=reward, advantage=0.5,
    )  # fmt: skip
    return RolloutGroup(
        group_id="g", task_id=None, status=status, reason=None, prompt=[], data=data or {}, sampling={},
        completions=[completion], metrics={"reward_mean": 1.0, "zero_variance": None},
    )  # fmt: skip


def test_turns_join_into_samples_that_end_on_a_sampled_token():
    turns = (
        turn([1, 2], [7, 14], [3], version=5),
        turn(None, [21], [4], version=4),
        turn([9], [28], [5], version=6),
    )
    first, second = to_samples(group_of(*turns))

    assert first.input_ids.tolist() == [1, 2, 7, 14, 3, 21]
    assert first.completion_mask.tolist() == [0, 0, 1, 1, 0, 1]
    assert first.old_log_probs.tolist() == [0, 0, -1, -2, 0, -3]
    assert (second.input_ids.tolist(), second.completion_mask.tolist()) == ([9, 28], [0, 1])
    assert (first.model_version, second.model_version, second.advantage) == (4, 6, 0.5)
    assert first.metrics == {
        "reward_mean": 1,
        "reward": 1,
        "rewards/a": 1,
        "rollout/truncated": 0,
        "rollout/num_turns": 3,
        "rollout/duration_s": 1,
    }


@pytest.mark.parametrize(
    "state", [{"reward": None}, *({"status": s} for s in ("failed", "stale", "cancelled", "filtered"))]
)
def test_what_is_unscored_or_given_up_yields_no_sample(state):
    assert to_samples(group_of(turn([1], [2]), **state)) == []


IDS = st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=5)
TURNS = st.builds(turn, st.none() | IDS, IDS, st.just([]) | IDS)
DATA = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.just(-(10**40))
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(TURNS, max_size=4), DATA)
def test_both_wire_forms_give_the_record_back(turns, value):
    group = group_of(turn([1], [2]), *turns, data={"value": value})
    assert from_json(to_json(group), RolloutGroup) == group == from_msgpack(to_msgpack(group), RolloutGroup)
    assert group != group_of(turn([1], [3]), *turns, data={"value": value})


def test_arrays_are_lists_in_json_and_little_endian_bytes_in_msgpack():
    record = turn([1], [7])
    assert json.loads(to_json(record))["generation_logprobs"] == [-1.0]
    raw = msgspec.msgpack.decode(to_msgpack(record))
    assert (raw["generation_ids"], raw["generation_logprobs"]) == (b"\x07\0\0\0", b"\0\0\x80\xbf")
    decoded = from_msgpack(to_msgpack(record), TurnRecord)
    assert (decoded.generation_ids.dtype, decoded.generation_logprobs.dtype) == (np.int32, np.float32)
    assert decoded.generation_ids.flags.writeable


def test_nesting_is_allowed_up_to_64():
    assert parse_untrusted_json("[" * 64 + "]" * 64)
    for depth in (65, 100_000):
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            parse_untrusted_json("[" * depth + "]" * depth)
