import asyncio

import msgspec
import numpy as np

from rollout_worker.backends.given_ids import score_ids
from rollout_worker.backends.transport import LARGE_REPLY_BYTES, Transport
from rollout_worker.config import BackendConfig
from rollout_worker.logs import Redactor


class AnswersAtOnce(Transport):
    async def post(self, path, body):
        choice = {"prompt_logprobs": [None, {1: {"logprob": -1.0}}]}
        return msgspec.json.encode({"choices": [choice]}) + b" " * LARGE_REPLY_BYTES


async def test_large_replies_that_arrive_together_are_read_in_separate_turns_of_the_loop():
    transport = AnswersAtOnce(BackendConfig(kind="vllm", url="http://127.0.0.1:9"), 1, Redactor([]))
    ids = np.ones(2, np.int32)
    calls = [asyncio.create_task(score_ids(transport, "vllm", ids, "big")) for _ in range(4)]
    counts = {0}
    while max(counts) < len(calls):
        await asyncio.sleep(0)
        counts.add(sum(call.done() for call in calls))
    assert counts == {0, 1, 2, 3, 4}
    assert [call.result().logprobs.tolist() for call in calls] == [[0, -1]] * 4
