"""Pauses and new weights, through the routes that vLLM has for them."""

import asyncio
import json
import shutil
import socket

import aiohttp
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout_schemas import to_samples
from rollout_worker.errors import SetupError
from rollout_worker.local_model.model import load_model
from rollout_worker.local_model.protocol import StatusError
from rollout_worker.local_model.weights import Weights
from tests.support.local_server import KEY, LocalServer, serve_local
from tests.support.tiny_model import forward_logprobs, make_tiny_model

PROMPT = [40, 41, 42]
SHAPE = {"initializer_range": 0.2, "max_position_embeddings": 10**7}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By the label that the tests give them."""
    return {str(seed): make_tiny_model(tmp_path_factory.mktemp("tiny"), seed, **SHAPE) for seed in (0, 1)}


@pytest.fixture(scope="module")
def shared_server(folders):
    with serve_local(folders["0"]) as server:
        yield server


@pytest.fixture
async def server(shared_server, folders):
    await shared_server.update(folders["0"], "0")
    return shared_server


@pytest.fixture
def model(folders):
    return load_model(str(folders["0"]), None, None)


def assert_holds(network, folder):
    held = network.state_dict()
    assert all(
        torch.equal(held[name], saved) for name, saved in load_file(folder / "model.safetensors").items()
    )


@pytest.mark.parametrize("mode", ["abort", "wait"])
async def test_a_pause_ends_the_requests_in_flight_and_refuses_new_ones(server, mode):
    max_tokens = None if mode == "abort" else 100
    request = asyncio.create_task(server.complete_exactly(PROMPT, max_tokens=max_tokens))
    await server.until_started(request)
    await server.post(f"/pause?mode={mode}")

    assert (await server.call("/load"))[1] == {"server_load": 0}
    choice = await request
    assert choice["finish_reason"] == {"abort": "abort", "wait": "length"}[mode] and choice["token_ids"]
    assert (await server.call("/v1/completions", {"prompt": PROMPT}))[0] == 503
    assert (await server.call("/health"))[0] == 200
    assert (await server.call("/is_paused"))[1] == {"is_paused": True}
    await server.post("/resume")
    assert (await server.call("/is_paused"))[1] == {"is_paused": False}
    await server.complete_exactly(PROMPT)


async def test_a_kept_request_goes_on_under_the_new_weights_and_names_both(server, folders):
    settings = {"max_tokens": None, "return_weight_versions": True}
    kept = asyncio.create_task(server.complete(PROMPT, **settings))
    await server.until_running(1)
    await server.post("/pause?mode=keep")
    held = asyncio.create_task(server.complete(PROMPT, **settings))
    await server.update(folders["1"], "1", mode="keep")
    await server.until_running(2)
    await server.post("/pause?mode=abort")

    for choice, labels in ((await kept, ["0", "1"]), (await held, ["1"])):
        spans, ids = choice["weight_versions"], choice["token_ids"]
        assert [span["version"] for span in spans] == labels
        assert [span["start"] for span in spans] + [len(ids)] == [0] + [span["end"] for span in spans]
        for span in spans:
            part = slice(span["start"], span["end"])
            expected = forward_logprobs(folders[span["version"]], PROMPT + ids)[len(PROMPT) :]
            np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][part], expected[part], atol=1e-3)


async def test_a_prompt_that_was_just_read_is_read_again_with_the_new_weights(server, folders):
    await server.complete_exactly(PROMPT)
    await server.reload(folders["1"])
    await LocalServer(server.url, folders["1"]).complete_exactly(PROMPT)
    assert (await server.call("/weight_info"))[1] == {"weight_version": "0"}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/pause?mode=halt", {}, "mode"),
        ("/pause?moed=keep", {}, "moed"),
        ("/collective_rpc", {"method": "save_sharded_state", "kwargs": {"weights_path": "a"}}, "method"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {}}, "weights_path"),
        (
            "/collective_rpc",
            {"method": "reload_weights", "kwargs": {"weights_path": "a/b"}},
            "no such folder",
        ),
        ("/update_weight_version", {"new_version": 1}, "new_version"),
    ],
)
async def test_a_bad_call_is_told_what_is_wrong_and_changes_nothing(server, path, body, words):
    status, reply = await server.call(path, body)
    assert (status, words in reply["error"]["message"]) == (400, True)
    choice = await server.complete_exactly(PROMPT, return_weight_versions=True)
    assert choice["weight_versions"][0]["version"] == "0"


@pytest.mark.parametrize("header", [{"Origin": "http://page.example"}, {"Host": "page.example"}])
async def test_a_web_page_cannot_pause_it(server, header):
    headers = header | {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.request("POST", f"{server.url}/pause", headers=headers) as reply:
        assert reply.status == 403
    assert (await server.call("/is_paused"))[1] == {"is_paused": False}


def save(folder, weights):
    save_file(weights, folder / "model.safetensors")


SPOILED = {
    "no .safetensors file": lambda folder, weights: torch.save(weights, folder / "pytorch_model.bin"),
    "header": lambda folder, _: (folder / "model.safetensors").write_bytes(b"\xff" * 100),
    f"missing, such as {NORM}": lambda folder, weights: save(
        folder, {name: weights[name] for name in weights.keys() - {NORM}}
    ),
    "not the model's, such as extra": lambda folder, weights: save(
        folder, weights | {"extra": torch.ones(1)}
    ),
    f"wrong shape, such as {NORM}": lambda folder, weights: save(folder, weights | {NORM: torch.ones(3)}),
    f"not finite, such as {NORM}": lambda folder, weights: save(folder, weights | {NORM: weights[NORM] / 0}),
}


@pytest.mark.parametrize("words", SPOILED)
def test_a_spoiled_checkpoint_is_refused_whole(model, folders, tmp_path, words):
    SPOILED[words](tmp_path, load_file(folders["1"] / "model.safetensors"))
    with pytest.raises(StatusError, match=words):
        Weights(model.network, "tiny").load(tmp_path)
    assert_holds(model.network, folders["0"])


def test_writing_over_the_first_weights_does_not_change_the_model(folders, tmp_path):
    folder = shutil.copytree(folders["0"], tmp_path / "model")
    network = load_model(str(folder), None, None).network
    shutil.copyfile(folders["1"] / "model.safetensors", folder / "model.safetensors")
    assert_holds(network, folders["0"])


def test_tied_half_precision_shards_load_and_may_then_be_overwritten(tmp_path):
    first, second = (make_tiny_model(tmp_path / str(seed), seed, tie_word_embeddings=True) for seed in (0, 1))
    served, trained = (load_model(str(folder), None, None).network for folder in (first, second))
    out = tmp_path / "step 1"
    trained.to(torch.bfloat16).save_pretrained(out, max_shard_size="50KB")
    save_file({"other.name": torch.ones(1)}, out / "consolidated.safetensors")

    Weights(served, "tiny").load(out)
    for file in out.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))

    assert len(list(out.glob("model-*.safetensors"))) > 1
    for name, tensor in trained.state_dict().items():
        assert torch.equal(served.state_dict()[name], tensor.float())


@pytest.mark.parametrize("fate", ["kept", "deleted", "overwritten", "of a newer format", "of another model"])
def test_a_new_process_has_the_last_weights_or_does_not_take_their_label(model, folders, tmp_path, fate):
    note, checkpoint = tmp_path / "note.json", shutil.copytree(folders["1"], tmp_path / "checkpoint")
    before = Weights(model.network, "other" if fate == "of another model" else "tiny", note)
    before.load(checkpoint)
    before.relabel("7")
    if fate == "deleted":
        shutil.rmtree(checkpoint)
    elif fate == "overwritten":
        save(checkpoint, load_file(folders["1"] / "model.safetensors") | {NORM: torch.ones(64).half()})
    elif fate == "of a newer format":
        note.write_text(json.dumps(json.loads(note.read_text()) | {"format_version": 2}))

    network = load_model(str(folders["0"]), None, None).network
    assert Weights(network, "tiny", note).label == {"kept": "7", "of another model": "default"}.get(fate, "0")
    assert_holds(network, folders["1" if fate == "kept" else "0"])


async def test_the_trainer_reaches_it_with_the_workers_key_and_its_update_outlives_a_crash(
    start_worker, folders
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "servers": [],
        "model": {"name": str(folders["0"]), "tokenizer": None},
        "local_model": {"port": port},
    }
    worker = await start_worker(server={"api_key": KEY}, **settings)
    local = LocalServer(f"http://127.0.0.1:{port}", folders["1"])
    assert (await local.call("/pause", {}, key="wrong"))[0] == 401
    await local.update(folders["1"], "7")
    await worker.client.set_policy(7)

    (child,) = (child for child in psutil.Process().children() if f"--port={port}" in child.cmdline())
    child.kill()
    samples = to_samples(await worker.roll_out(sampling={"max_tokens": 5}))

    assert [sample.model_version for sample in samples] == [7, 7]
    for sample in samples:
        expected = forward_logprobs(folders["1"], sample.input_ids) * sample.completion_mask
        np.testing.assert_allclose(sample.old_log_probs, expected, atol=1e-3)
    with pytest.raises(SetupError, match=f"local_model.port = {port}: Address already in use"):
        await start_worker(server={"data_dir": "second"}, **settings)
