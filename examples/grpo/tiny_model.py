"""Saves a random Llama with 2 layers and a token for each byte: python tiny_model.py FOLDER"""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template: str):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=chat_template,
    )


def random_network(tokenizer, seed: int, model_type: str = "llama", **overrides):
    settings = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,  # heads of 32, the smallest that vLLM's CPU backend takes
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides))


def save_tiny_model(folder: Path, seed: int = 0):
    tokenizer = byte_tokenizer(CHATML)
    # The usual 0.02 is meant for wide models. At this width it leaves the prompt too little say.
    network = random_network(tokenizer, seed, initializer_range=0.1)
    tokenizer.save_pretrained(folder)
    network.save_pretrained(folder)
    return network


if __name__ == "__main__":
    save_tiny_model(Path(sys.argv[1]))
