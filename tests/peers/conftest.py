import pytest

from tests.peers.real_vllm import serve_vllm
from tests.support.tiny_model import cached_tool_caller


@pytest.fixture(scope="session")
def shared_vllm():
    """The URL of the one vLLM, which is slow to start. A test first loads the weights that it needs."""
    with serve_vllm(cached_tool_caller()) as url:
        yield url
