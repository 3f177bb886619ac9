"""A history that is rendered again, from its last rendering, gets the ids and refusals of a fresh one."""

import json
import random

import pytest

from rollout_worker.chat.bridge import PROBE_TOOL, probe_reply, turn_before
from rollout_worker.chat.files import TokenizerFiles
from rollout_worker.chat.format import ChatFormat, NoRoom
from rollout_worker.chat.rendering import Encoding, Rendering
from rollout_worker.chat.template import TemplateFailure
from rollout_worker.chat.tokenizer import ChatTokenizer
from rollout_worker.config import ModelConfig
from tests.chat.test_newest_templates import load
from tests.chat.test_tokenizer import CONTROLS, FLAGS, LETTERS, spec
from tests.support import pictures, tokenizer
from tests.support.families import NEWEST

WORDS = [
    "the",
    " an",
    "swer",
    " ",
    "\n",
    "\n\n",
    "12",
    "世界",
    "<",
    "[",
    "/no_think",
    "</think>",
    "<|im_end|>",
]


def small_chat(folder, template=None, **config):
    return ChatFormat(ModelConfig(name="m", **config), str(tokenizer.save(folder, template)))


def histories(rng, steps, has_images=False):
    """It grows by a turn and a reply. Sometimes an earlier message is changed in place, or it is cut."""

    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(1, 6)))

    def user():
        images = {"images": [{"sha256": "0" * 64, "at": 0}]} if has_images and rng.random() < 0.5 else {}
        return {"role": "user", "content": text(), **images}

    messages = [user()]
    for _ in range(steps):
        reply = probe_reply("tool", text()) if rng.random() < 0.3 else user()
        messages += [turn_before([reply], text()) | {"reasoning_content": text()}, reply]
        if rng.random() < 0.2:
            rng.choice(messages)["content"] += text()
        if rng.random() < 0.1:
            del messages[rng.randrange(1, len(messages), 2) :]
        yield messages


def count_equal_renderings(chat, rng, steps, has_images=False):
    last, count, tools = Rendering(), 0, rng.choice([[], [PROBE_TOOL]])
    for messages in histories(rng, steps, has_images):
        try:
            fresh = chat.render(messages, tools, is_history=True)
        except TemplateFailure as failure:
            with pytest.raises(TemplateFailure) as refusal:
                chat.render_again(last, messages, tools)
            assert str(refusal.value) == str(failure)
            del messages[-2 if len(messages) > 1 else 1 :]
        else:
            last, count = chat.render_again(last, messages, tools), count + 1
            assert last.encoding.ids.tolist() == fresh.tolist()
    return count


@pytest.mark.parametrize("template", [name for name in NEWEST if name != "smollm2"])
def test_each_template_gives_the_ids_of_a_fresh_rendering(template, tmp_path):
    assert count_equal_renderings(load(template, tmp_path), random.Random(template), 12) >= 3


def long_history(rng, steps, tool_share, has_system=False):
    """It only grows. With a `tool_share` of 1, a user cuts in on ten calls, and no more are made."""
    messages = [{"role": "system", "content": "Be brief."}] * has_system + [probe_reply("user", "Go.")]
    for number in range(steps):
        text = "".join(rng.choices(WORDS, k=rng.randrange(1, 6))) + f"x{number}"
        reply = probe_reply("tool" if rng.random() < tool_share else "user", text)
        messages = [*messages, turn_before([reply], text[::-1]) | {"reasoning_content": text}, reply]
        if reply["role"] == "tool" and tool_share == 1:
            messages.append(probe_reply("user", text))
            tool_share = 1 if number < 9 else 0
        if rng.random() < 0.7:
            yield messages


def again_and_afresh(chat, histories, tools=()):
    last = Rendering()
    for messages in histories:
        try:
            fresh = chat.render(messages, list(tools), is_history=True)
        except TemplateFailure:
            with pytest.raises(TemplateFailure):
                chat.render_again(last, messages, list(tools))
            return
        last = chat.render_again(last, messages, list(tools))
        yield last.encoding.ids.tolist(), fresh.tolist()


@pytest.mark.parametrize(
    "template",
    ["deepseekv3_v3", "gemma4", "glm5", "gptoss", "mistral", "nemotron_3_nano", "qwen3", "qwen3_6"],
)
def test_each_family_gives_a_long_history_the_ids_of_a_fresh_rendering(template, tmp_path, caplog):
    chat, rng = load(template, tmp_path), random.Random(template)
    pairs = list(again_and_afresh(chat, long_history(rng, 16, tool_share=0)))
    pairs += again_and_afresh(
        chat, long_history(rng, 24, tool_share=0.3, has_system=rng.random() < 0.5), [PROBE_TOOL]
    )
    pairs += again_and_afresh(chat, long_history(rng, 16, tool_share=1), [PROBE_TOOL])
    assert pairs
    assert all(again == afresh for again, afresh in pairs)
    assert "rendered whole" not in caplog.text


def test_the_templates_work_grows_with_the_turns_and_not_their_square(tmp_path, monkeypatch):
    chat, last, counts = load("qwen3", tmp_path), Rendering(), []
    render = chat.template.render
    monkeypatch.setattr(chat.template, "render", lambda *args: counts.append(len(args[0])) or render(*args))
    for messages in long_history(random.Random(0), 200, tool_share=0):
        last = chat.render_again(last, messages, [])
    assert sum(counts) < 16 * len(messages)


CHATML = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s{{ m.content }}<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n%s{%% endif %%}"
)


@pytest.mark.parametrize(
    "parts",
    [
        ("{{ loop.index }}", ""),
        ("{% if loop.revindex < 40 %}{{ m.reasoning_content }}{% endif %}", ""),
        ("{% if loop.first %}{{ messages | length }}{% endif %}", ""),
        ("", "{% if 'Go.' in messages | map(attribute='content') %}go{% endif %}"),
    ],
    ids=["numbered", "recent reasoning", "count at the top", "switched by an early message"],
)
def test_a_template_that_reads_far_back_is_rendered_whole(parts, tmp_path):
    chat = small_chat(tmp_path, CHATML % parts)
    pairs = list(again_and_afresh(chat, long_history(random.Random(0), 40, tool_share=0)))
    assert len(pairs) > 20
    assert all(again == afresh for again, afresh in pairs)


def test_a_template_that_no_probe_shows_up_is_found_out_on_a_real_history(tmp_path, caplog):
    chat = small_chat(
        tmp_path, CHATML % ("{% if m.content == 'Go.' %}{{ messages | length }}{% endif %}", "")
    )
    pairs = list(again_and_afresh(chat, long_history(random.Random(0), 40, tool_share=0)))
    assert all(again == afresh for again, afresh in pairs)
    assert caplog.text.count("rendered whole") == 1


def test_images_keep_their_placeholders_among_merged_tokens(tmp_path):
    chat, rng = small_chat(tmp_path, pictures.TEMPLATE, images=True), random.Random(0)
    assert sum(count_equal_renderings(chat, rng, 12, has_images=True) for _ in range(10)) == 120


@pytest.mark.parametrize("kind", ["plain", "metaspace", "nfkc", "unknown"])
def test_any_change_to_a_text_gives_the_ids_of_a_fresh_encoding(kind, tmp_path):
    """With tokens that swallow white space, that begin longer ones, and that merges can reach."""
    document, rng = spec(kind), random.Random(kind)
    added = document["added_tokens"]
    added[3]["lstrip"] = True
    added.append({"id": added[-1]["id"] + 1, "content": "</s>ab", **FLAGS})
    if kind == "unknown":
        document["model"]["unk_token"] = "<s>"
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"unk_token": "<s>"}))
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    ours, encoding = ChatTokenizer(TokenizerFiles.locate(str(tmp_path))), Encoding()
    pieces = [*CONTROLS * 4, *LETTERS, "ab", "  ", "é", "\uff1cs\uff1e", *ours.shield(CONTROLS)]
    for _ in range(300):
        kept = max(0, len(encoding.text) - rng.choice([0, 1, 5, 20, 60]))
        text = encoding.text[:kept] + "".join(rng.choices(pieces, k=rng.randrange(8)))
        encoding = encoding.changed_to(text, ours, ours.encode)
        assert encoding.ids.tolist() == ours.encode(text).tolist(), text


def test_only_the_end_of_a_grown_history_is_encoded(tmp_path, monkeypatch):
    chat, encoded = small_chat(tmp_path), []
    messages = [{"role": role, "content": "the answer " * 20} for role in ["user", "assistant"] * 50]
    last, encode = chat.render_again(Rendering(), messages[:-3], []), chat.tokenizer.encode
    monkeypatch.setattr(chat.tokenizer, "encode", lambda text: encoded.append(text) or encode(text))
    chat.render_again(last, messages[:-1], [], room_tokens=10**6)
    assert "".join(encoded).count("the answer") <= 60


def test_old_messages_are_still_checked_and_new_ones_counted(tmp_path):
    forgetful = tokenizer.TEMPLATE.read_text().replace("else messages)", "else messages[-3:])")
    chat = small_chat(tmp_path, forgetful)
    messages = [{"role": role, "content": "a"} for role in ["user", "assistant"] * 3]
    last = chat.render_again(Rendering(), messages[:3], [])
    with pytest.raises(TemplateFailure, match="leaves out the text of message 0"):
        chat.render_again(last, messages[:5], [])
    with pytest.raises(NoRoom):
        chat.render_again(
            last, [*messages[:2], {"role": "user", "content": "< " * 10**5}], [], room_tokens=99
        )
