import numpy as np
import pytest

from rollout_worker.local_model.protocol import CompletionRequest
from rollout_worker.local_model.sampling import Sampler

CHANCES = np.array([0.15, 0.5, 0.05, 0.3])
LOGITS = np.log(CHANCES).astype(np.float32) + 3


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"top_k": -1}, CHANCES),
        ({"top_k": 1000}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.85}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [0.15, 0.5, 0, 0.3]),
        ({"logit_bias": {1: -100}}, [0.15, 0, 0.05, 0.3]),
    ],
)
def test_tokens_follow_the_settings_and_logprobs_do_not(settings, weights):
    sampler = Sampler(CompletionRequest((0,), seed=0, **settings))
    tokens, logprobs = zip(*(sampler.sample(LOGITS) for _ in range(3000)), strict=True)
    shares, expected = np.bincount(tokens, minlength=4) / len(tokens), np.divide(weights, sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(logprobs, np.log(CHANCES)[list(tokens)], atol=1e-5)


@pytest.mark.parametrize("shift", [0, -10], ids=["positive logits", "negative logits"])
def test_the_repetition_penalty_counts_the_prompt_and_the_output(shift):
    sampler = Sampler(CompletionRequest((1,), temperature=0, repetition_penalty=100))
    logits = np.array([3, 5, 2, 4], np.float32) + shift
    assert [sampler.sample(logits)[0] for _ in range(3)] == [3, 0, 2]
