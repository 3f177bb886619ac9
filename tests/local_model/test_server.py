import asyncio
import contextlib

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from rollout_worker.local_model.engine import MAX_ROWS
from tests.support.local_server import serve_local, server_process
from tests.support.tiny_model import make_tiny_model

EOS = 258
PROMPT = [40, 41, 42]
# Large weights make logprobs depend strongly on context, so that a wrong mask or position shows.
SHARP = {"initializer_range": 0.2}
# A request that may fill this context ends only when its connection closes.
ENDLESS = {"max_position_embeddings": 10**7}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_local(make_tiny_model(tmp_path_factory.mktemp("tiny"), **SHARP, **ENDLESS)) as server:
        yield server


@contextlib.asynccontextmanager
async def endless_requests(server, count, prompt=PROMPT):
    await server.until_running(0)
    requests = [asyncio.create_task(server.complete(prompt, max_tokens=None)) for _ in range(count)]
    try:
        await server.until_running(count)
        yield
        assert not any(request.done() for request in requests)
    finally:
        for request in requests:
            request.cancel()
        await asyncio.wait(requests)


async def check_requests_that_join_and_leave(server):
    async with endless_requests(server, 1):
        shapes = [(200, 3), (1, 60), (30, 25), (30, 1), (30, 40), (7, 12)]
        requests = [
            asyncio.create_task(server.complete_exactly(list(range(length)), max_tokens=count, seed=count))
            for length, count in shapes
        ]
        await requests[0]
        await server.complete_exactly(list(range(100, 190)), max_tokens=10)
    choices = await asyncio.gather(*requests)
    assert [len(choice["token_ids"]) for choice in choices] == [count for _, count in shapes]


async def test_logprobs_stay_exact_as_requests_join_and_leave(server):
    await check_requests_that_join_and_leave(server)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral", "sliding_window": 8},
        {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    ],
    ids=["sliding window", "hybrid"],
)
async def test_models_whose_caches_cannot_merge_are_exact_too(tmp_path, config):
    with serve_local(make_tiny_model(tmp_path, **config, **SHARP, **ENDLESS)) as server:
        await check_requests_that_join_and_leave(server)


async def test_requests_beyond_the_batch_size_wait_their_turn(server):
    await asyncio.gather(*(server.complete_exactly([5] * (1 + i % 3)) for i in range(MAX_ROWS + 8)))


async def test_logprobs_ignore_the_sampling_settings(server):
    filters = {"top_p": 0.8, "top_k": 20, "min_p": 0.01}
    await server.complete_exactly(PROMPT, temperature=0.5, repetition_penalty=2, logit_bias={7: 4}, **filters)


async def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(server):
    alone = await server.complete(PROMPT, seed=7)
    async with endless_requests(server, 2, prompt=[9] * 20):
        same, other = await asyncio.gather(server.complete(PROMPT, seed=7), server.complete(PROMPT, seed=8))
    assert alone["token_ids"] == same["token_ids"] != other["token_ids"]


async def test_eos_is_in_the_ids_with_its_logprob_but_not_in_the_text(server):
    settings = {"logit_bias": {EOS: 100}, "return_weight_versions": True, "cache_salt": "1"}
    choice = await server.complete_exactly(PROMPT, ignore_eos=False, max_tokens=1, **settings)
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([EOS], "", "stop")
    assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 1}]
    assert choice["usage"] == {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    assert (await server.complete(PROMPT, max_tokens=2, **settings))["token_ids"] == [EOS, EOS]


async def test_a_stop_cuts_the_text_but_not_the_ids(server):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 100), "seed": 1, "temperature": 3}
    whole = await server.complete(PROMPT, **letters)
    ids, text = whole["token_ids"], whole["text"]
    assert (whole["finish_reason"], len(text)) == ("length", 16)

    by_string = await server.complete(PROMPT, stop=["never", text[5:9]], **letters)
    assert (by_string["token_ids"], by_string["text"]) == (ids[:9], text[:5])
    by_id = await server.complete(PROMPT, stop_token_ids=[ids[6]], **letters)
    end = ids.index(ids[6])
    assert (by_id["token_ids"], by_id["text"]) == (ids[: end + 1], text[:end])
    assert by_string["finish_reason"] == by_id["finish_reason"] == "stop"


async def test_closing_the_connection_frees_the_row(server):
    async with endless_requests(server, MAX_ROWS):
        waiting = asyncio.create_task(server.complete(PROMPT))
    await waiting
    await server.until_running(0)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "other"),
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"prompt": [1, 259]}, 400, "259 in prompt is out of vocabulary"),
        ({"prompt": [-1]}, 400, "out of vocabulary"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": "text"}, 400, "prompt"),
        ({"logit_bias": {999: 1}}, 400, "logit_bias"),
        ({"stop": [""]}, 400, "stop"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "malformed"),
        ({"logprobs": 5}, 400, "logprobs"),
    ],
)
async def test_a_bad_request_is_told_what_is_wrong(server, change, status, words):
    answered, reply = await server.call("/v1/completions", {"prompt": PROMPT} | change)
    assert answered == status
    assert words in reply["error"]["message"]


@pytest.mark.parametrize("path", ["/health", "/v1/models", "/v1/completions", "/pause", "/collective_rpc"])
async def test_every_route_needs_the_key(server, path):
    assert (await server.call(path, key="wrong"))[0] == 401


async def test_tokenize_uses_the_tokenizer_file(server):
    text = "héllo<|im_end|>"
    _, reply = await server.call("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert reply["tokens"] == Tokenizer.from_file(str(server.folder / "tokenizer.json")).encode(text).ids


async def test_the_context_clamps_replies_and_refuses_long_prompts(tmp_path):
    folder = make_tiny_model(tmp_path / "model")
    (tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer.json").rename(tmp_path / "tokenizer" / "tokenizer.json")
    with serve_local(folder, "--max-context", "32", "--tokenizer", tmp_path / "tokenizer") as server:
        assert (await server.call("/health"))[0] == 200
        card = (await server.call("/v1/models"))[1]["data"][0]
        assert (card["id"], card["max_model_len"]) == ("tiny", 32)
        choice = await server.complete([1] * 30, max_tokens=100)
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")
        status, reply = await server.call("/v1/completions", {"prompt": [1] * 32})
        assert status == 400
        assert "maximum context length is 32" in reply["error"]["message"]


async def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path):
    weights = load_file(make_tiny_model(tmp_path, **ENDLESS) / "model.safetensors")
    weights["model.embed_tokens.weight"][99] = float("nan")
    save_file(weights, tmp_path / "model.safetensors")
    with serve_local(tmp_path) as server:
        bystander = asyncio.create_task(server.complete(PROMPT, max_tokens=None, logit_bias={1: 100}))
        await server.until_running(1)
        status, reply = await server.call("/v1/completions", {"prompt": PROMPT, "logit_bias": {99: 100}})
        assert (status, "not finite" in reply["error"]["message"]) == (500, True)
        await server.complete_exactly(PROMPT, logit_bias={99: -100})
        assert bystander.cancel()


def start_error(folder, **options):
    with server_process(folder, **options) as process:
        lines = process.stdout.readlines()
        assert (len(lines), process.wait()) == (1, 1)
    assert lines[0].startswith("error: ")
    return lines[0]


def test_a_missing_folder_is_one_line_of_error(tmp_path):
    assert "no such folder" in start_error(tmp_path / "absent")


def test_missing_weights_are_not_made_up(tmp_path):
    weights = load_file(make_tiny_model(tmp_path) / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    assert "model.norm.weight" in start_error(tmp_path)


def test_without_torch_the_error_names_the_extra(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
    assert "'local' extra" in start_error(tmp_path, environ={"PYTHONPATH": str(tmp_path)})
