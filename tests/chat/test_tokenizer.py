"""Needs neither transformers nor a download, so that it also runs against tokenizers 1.x."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rollout_worker.chat.files import TokenizerFiles
from rollout_worker.chat.template import ChatTemplate
from rollout_worker.chat.tokenizer import ChatTokenizer

CONTROLS = ["<s>", "</s>", "<tool_call>", "[INST]", "/nothink", "§"]
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
LETTERS = sorted(set("".join(CONTROLS) + 'abxyz01 \n"\\▁') - {"§"})
PIECES = st.sampled_from([*CONTROLS, *LETTERS, "\uff1cs\uff1e", "  ", "<tool_", "call>"])
TEXTS = st.lists(PIECES, max_size=12).map("".join)
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


def spec(kind):
    """Vocabularies in which `<s>` is also reachable by ordinary merges."""
    vocab = {token: i for i, token in enumerate([*LETTERS, "<s", "<s>", "ab"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["<", "s"], ["<s", ">"], ["a", "b"]]}
    added = [{"id": vocab["<s>"], "content": "<s>", **FLAGS}]
    added += [
        {"id": len(vocab) + i, "content": text, **FLAGS} for i, text in enumerate([*CONTROLS[1:], "  "])
    ]
    added[1]["rstrip"] = kind == "metaspace"
    added[2] |= {"special": False, "normalized": True}
    added[-1]["special"] = False
    parts = {"normalizer": None, "pre_tokenizer": None, "post_processor": None, "decoder": {"type": "Fuse"}}
    parts |= {"metaspace": {"pre_tokenizer": METASPACE}, "nfkc": {"normalizer": {"type": "NFKC"}}}.get(
        kind, {}
    )
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": added,
        "model": model,
        **parts,
    }


@pytest.fixture(scope="module", params=["plain", "metaspace", "nfkc"])
def pair(request, tmp_path_factory):
    """Ours, and the library's own on the same file."""
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(json.dumps(spec(request.param)))
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return ChatTokenizer(TokenizerFiles.locate(str(folder))), plain.compile() if hasattr(
        plain, "compile"
    ) else plain


@given(first=TEXTS, second=TEXTS)
def test_no_text_becomes_a_control_token_whatever_the_template_does_to_it(pair, first, second):
    ours, _ = pair
    source = (
        "<s>{{ a }}{{ b }}</s>{{ a | replace('x', '') | trim }}[INST]{{ b | tojson(ensure_ascii=True) }}</s>"
    )
    rendered = ChatTemplate(
        source, "t", ours.shield({"a": first, "b": second.replace("nothink", "")})
    ).render([], [])
    names = {token_id: text for text, token_id in ours.control_ids.items()}
    found = [names[token] for token in ours.encode(rendered).tolist() if token in names]
    assert [name for name in found if name != "/nothink"] == ["<s>", "</s>", "[INST]", "</s>"]


@given(text=TEXTS)
def test_shielded_text_is_spelled_out_whole(pair, text):
    ours, _ = pair
    ids = ours.encode(ours.shield(text))
    assert not set(ids.tolist()) & set(ours.control_ids.values())
    ignored = str.maketrans({"§": "", "▁": "", " ": "", "\uff1c": "", "\uff1e": "", "<": "", ">": ""})
    assert ours.decode(ids).translate(ignored) == text.translate(ignored)


@given(parts=st.lists(st.text("abxy01 \n<[", max_size=8), min_size=3, max_size=3))
def test_text_without_control_strings_gets_the_plain_tokenizers_ids(pair, parts):
    ours, plain = pair
    frame = "{}<s>{}</s>{}<tool_call>"
    expected = plain.encode(frame.format(*parts), add_special_tokens=False).ids
    assert ours.encode(frame.format(*ours.shield(parts))).tolist() == expected


def test_ids_past_the_vocabulary_decode_to_nothing(pair):
    ours, plain = pair
    assert ours.decode(np.arange(ours.size - 1, ours.size + 50, dtype=np.int32)) == "  "
    assert ours.size == plain.get_vocab_size()


def test_indentation_that_is_an_added_token_stays_one_token(tmp_path):
    document = spec("plain")
    document["added_tokens"][-1]["content"] = "▁▁"
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    ours = ChatTokenizer(TokenizerFiles.locate(str(tmp_path)))
    assert ours.encode(ours.shield("▁▁")).tolist() == [document["added_tokens"][-1]["id"]]


def test_added_tokens_that_only_the_config_lists_are_control_tokens(tmp_path):
    document = spec("plain")
    next_id = document["added_tokens"][-1]["id"] + 1
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    listed = {"added_tokens_decoder": {str(next_id): {"content": "<ab>"}}, "eos_token": {"content": "<ab>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed))
    ours = ChatTokenizer(TokenizerFiles.locate(str(tmp_path)))
    assert ours.encode("<ab>").tolist() == list(ours.eos_ids) == [next_id]
    assert next_id not in ours.encode(ours.shield("<ab>"))
