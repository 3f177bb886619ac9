"""Models small enough to make in a test, and the reference that servers' logprobs are checked against.

torch is imported inside functions, so that tests which need no model do not pay for it.
"""

import contextlib
import functools
import hashlib
import random
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")
ADD_TOOL = '''\
def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: First.
        b: Second.
    """
    return a + b
'''

_ROOT = Path(__file__).resolve().parents[2]
_CACHE = _ROOT / ".pytest_cache" / "models"
_SOURCES = (Path(__file__), TEMPLATE, _ROOT / "examples" / "grpo" / "tiny_model.py")
_STEPS = 400
_DIALOGUES_PER_STEP = 4
_PEAK_LEARNING_RATE = 5e-3
_QUESTIONS = ("Add {} and {}.", "What is {} + {}?", "Use the tool to add {} and {}.", "{}+{}")


def make_tiny_model(folder, seed=0, **config):
    """Save a random 2-layer Llama with one token for each byte. `config` overrides its settings."""
    return _save(*_untrained(seed, **config), folder)


def make_tool_caller(folder):
    """Save a tiny model that calls `add` with two random digits, and answers its result with "It is D."."""
    import torch

    network, tokenizer = _untrained(seed=0)
    chance = random.Random(0)
    schemas = _add_schemas()
    optimizer = torch.optim.Adam(network.parameters(), _PEAK_LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1, 3 * (1 - step / _STEPS))
    )
    with _one_thread():
        for step in range(_STEPS):
            lesson = _lesson(tokenizer, schemas[step % len(schemas)], chance)
            _loss(network, *lesson).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return _save(network, tokenizer, folder)


def cached_tool_caller():
    """The folder of `make_tool_caller`, built once for all test runs and processes. Do not write to it."""
    key = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:16]
    folder = _CACHE / f"tool-caller-{key}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    # The lock spares parallel processes the same work. The rename keeps a killed build from being used.
    with FileLock(_CACHE / "lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                make_tool_caller(Path(scratch) / "model").rename(folder)
    return folder


def perturbed_copy(folder, out, seed):
    """Save the model with noise on its matrices: its logprobs change clearly, but most of its habits stay."""
    import torch

    network = _load(folder)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weights in network.parameters():
            if weights.ndim == 2:
                weights += 0.15 * weights.std() * torch.randn(weights.shape, generator=generator)
    shutil.copytree(folder, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    network.save_pretrained(out)
    return Path(out)


def forward_logprobs(folder, input_ids):
    """The logprob of each token given those before it, from one plain forward pass. The first is 0."""
    import torch

    saved_at = [file.stat().st_mtime_ns for file in sorted(Path(folder).glob("*.safetensors"))]
    ids = torch.tensor([int(token) for token in input_ids])
    with torch.inference_mode(), _one_thread():
        logits = _cached_network(str(folder), tuple(saved_at))(ids[None], use_cache=False).logits[0]
    chosen = logits[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return np.concatenate([np.zeros(1, np.float32), chosen.numpy()])


@functools.lru_cache(maxsize=8)
def _cached_network(folder, saved_at):
    """`saved_at` is in the key so that a folder which is saved to again is read again."""
    return _load(folder)


def _load(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _save(network, tokenizer, folder):
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


@contextlib.contextmanager
def _one_thread():
    """At this size more threads gain nothing, and they are far slower on a busy machine."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _untrained(seed, **config):
    """The GRPO example's model, so that one vLLM can serve both, but with a template that has tools."""
    from examples.grpo.tiny_model import byte_tokenizer, random_network

    tokenizer = byte_tokenizer(TEMPLATE.read_text())
    return random_network(tokenizer, seed, **config), tokenizer


def _add_schemas():
    """The tool as transformers describes it, and as it reaches the template through vLLM's Responses API."""
    from transformers.utils import get_json_schema

    namespace = {}
    exec(ADD_TOOL, namespace)
    schema = get_json_schema(namespace["add"])
    shared = {key: schema["function"][key] for key in ("name", "description", "parameters")}
    return schema, {"type": "function", "function": shared | {"strict": False}}


def _lesson(tokenizer, schema, chance):
    """The ids of one system turn, and of several dialogues that follow it."""
    texts = [
        tokenizer.apply_chat_template(_dialogue(chance), tools=[schema], tokenize=False)
        for _ in range(_DIALOGUES_PER_STEP)
    ]
    cut = texts[0].index("<|im_start|>user")
    dialogues = tokenizer([text[cut:] for text in texts], padding=True, return_tensors="pt").input_ids
    is_taught = dialogues.new_zeros(dialogues.shape, dtype=bool)
    for row, ids in enumerate(dialogues):
        starts = (ids == tokenizer.convert_tokens_to_ids("<|im_start|>")).nonzero()[:, 0]
        ends = (ids == tokenizer.eos_token_id).nonzero()[:, 0]
        for start, end in zip(starts[1::2], ends[1::2], strict=True):
            is_taught[row, start + 1 + len("assistant\n") : end + 1] = True
    return tokenizer(texts[0][:cut], return_tensors="pt").input_ids, dialogues, is_taught


def _dialogue(chance):
    # The digits are unrelated to the question, so that sampled calls and answers vary within a group.
    a, b, answer = (chance.randrange(10) for _ in range(3))
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
    return [
        {"role": "user", "content": _question(chance)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a + b)},
        {"role": "assistant", "content": f"It is {answer}."},
    ]


def _question(chance):
    if chance.random() < 0.3:  # so that it calls the tool whatever it is asked
        return "".join(
            chance.choices(string.ascii_lowercase + "ABH0123456789    ,.?", k=chance.randrange(1, 60))
        )
    return chance.choice(_QUESTIONS).format(*(chance.randrange(chance.choice((10, 100))) for _ in range(2)))


def _loss(network, system_ids, dialogues, is_taught):
    from torch.nn.functional import cross_entropy

    # The system turn is most of the text, so it is computed once for all the dialogues.
    cache = network.model(system_ids, use_cache=True).cache
    cache.batch_repeat_interleave(len(dialogues))
    logits = network(dialogues, cache=cache).logits
    return cross_entropy(logits[:, :-1][is_taught[:, 1:]], dialogues[is_taught])
