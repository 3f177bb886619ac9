import pytest

from tests.support.learning import assert_learns

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]


def test_a_model_learns_through_the_real_vllm(shared_vllm):
    assert_learns("--vllm", shared_vllm)
