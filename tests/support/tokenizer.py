"""A small ChatML tokenizer that needs no download."""

import functools
import json
from pathlib import Path

from tokenizers import Tokenizer

FILE = Path(__file__).with_name("tokenizer.json")  # byte-level BPE: 800 tokens, then the TAGS
TEMPLATE = Path(__file__).with_name("chatml_tools.jinja")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Added but not special, as in Qwen.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
EOS = SPECIAL.index("<|im_end|>")


@functools.cache
def reference():
    """The plain tokenizer, which turns any control string into its token."""
    tokenizer = Tokenizer.from_file(str(FILE))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # 1.x or 0.2x


def encode(text):
    return reference().encode(text, add_special_tokens=False).ids


def decode(ids):
    return reference().decode([int(i) for i in ids], skip_special_tokens=False)


def save(folder, template=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_bytes(FILE.read_bytes())
    config = {"eos_token": "<|im_end|>", "chat_template": template or TEMPLATE.read_text()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
