"""A small ChatML tokenizer that needs no download."""

import functools
import json
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Added but not special, as in Qwen.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
EOS = SPECIAL.index("<|im_end|>")


@functools.cache
def reference():
    """The plain tokenizer, which turns any control string into its token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=800, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([topics["assignment"], topics["types"], "hello " * 500], trainer)
    tokenizer.add_tokens(TAGS)
    return tokenizer


def encode(text):
    return reference().encode(text, add_special_tokens=False).ids


def decode(ids):
    return reference().decode([int(i) for i in ids], skip_special_tokens=False)


def save(folder, template=None):
    folder.mkdir(parents=True, exist_ok=True)
    reference().save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<|im_end|>", "chat_template": template or TEMPLATE.read_text()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
