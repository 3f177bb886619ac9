import pytest

from rollout_worker.local_model.completion import Completion
from rollout_worker.local_model.engine import Engine
from rollout_worker.local_model.model import load_model
from rollout_worker.local_model.protocol import CompletionRequest, StatusError
from rollout_worker.local_model.weights import Weights
from tests.support.tiny_model import make_tiny_model


@pytest.mark.parametrize(("prompt", "bias"), [((99,), {}), ((1,), {99: 100.0})], ids=["prefill", "decode"])
def test_an_exception_in_a_step_fails_its_requests_and_the_engine_goes_on(tmp_path, prompt, bias):
    def break_on_99(module, inputs):
        if (inputs[0] == 99).any():
            raise MemoryError("no room")

    model = load_model(str(make_tiny_model(tmp_path)), None, None)
    model.network.get_input_embeddings().register_forward_pre_hook(break_on_99)
    engine = Engine(model, Weights(model.network, str(tmp_path)))

    def run(prompt, bias):
        completion = Completion(CompletionRequest(prompt, logit_bias=bias), model)
        engine.submit(completion)
        return completion.outcome.result()

    with pytest.raises(StatusError, match="no room") as caught:
        run(prompt, bias)
    assert caught.value.status == 500
    assert run((1,), {1: 100.0}) == "length"
