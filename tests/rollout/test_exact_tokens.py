"""Promise 1, through the service, over random conversations."""

import json
import random

import pytest

from rollout_schemas import to_samples
from tests.support.fake_server import Say
from tests.support.harness import assert_exact, target
from tests.support.tokenizer import EOS, SPECIAL, TAGS, TEMPLATE, decode, encode

CONTROL_IDS = {encode(text)[0] for text in SPECIAL + TAGS}
WORDS = [
    *SPECIAL,
    *TAGS,
    "<|im_",
    "end|>",
    "hello",
    " ",
    "\n",
    "\r\n",
    "世界",
    "🦜",
    '"',
    "\\",
    "{{ 1 }}",
    "\0",
    "[",
]
CODE = '''
async def echo(text: str) -> str:
    """Say it back."""
    return text


class Chatter:
    async def reset(self, lines):
        self._lines = list(lines)
        return self._lines.pop()

    async def get_user_message(self, messages):
        return self._lines.pop() if self._lines else None
'''
TEMPLATES = {
    "appending": TEMPLATE.read_text(),
    "rewriting": TEMPLATE.read_text().replace("'You are helpful.'", "'Messages: ' ~ messages | length"),
}


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 8)))


def odd_ids(rng, text):
    """Ids for the text that the tokenizer would not choose: it is cut at random places first."""
    cuts = sorted(rng.sample(range(len(text) + 1), k=min(len(text), 6)))
    return [token for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True) for token in encode(text[a:b])]


def random_turn(rng):
    text = random_text(rng).replace("<tool_call>", "")
    for _ in range(rng.choice([0, 1, 1, 2])):
        text += (
            f"<tool_call>{json.dumps({'name': 'echo', 'arguments': {'text': random_text(rng)}})}</tool_call>"
        )
    ids = [token for token in odd_ids(rng, text) if token != EOS]
    if rng.random() < 0.2:
        return Say(ids[: rng.randint(0, len(ids))], "abort")
    return Say([*ids, EOS])


def controls(ids):
    return [decode([token]) for token in ids if token in CONTROL_IDS]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("seed", range(3))
async def test_each_sampled_token_is_trained_once_in_its_context(start_worker, server, seed, template):
    rng = random.Random(seed)
    server.script, server.max_model_len = lambda ask: random_turn(random.Random(ask.body["seed"])), 100_000
    worker = await start_worker(
        code=CODE,
        template=TEMPLATES[template],
        tools={"echo": target("echo")},
        environments={"chatter": target("Chatter")},
    )
    answered_turns = 0
    for number in range(12):
        server.served.clear()
        prompt, lines = random_text(rng), [random_text(rng) for _ in range(rng.randint(1, 3))]
        sampling = {"seed": 100 * seed + number, "max_tokens": rng.choice([60, 1000])}
        group = await worker.roll_out(
            prompt, environment="chatter", data={"lines": lines}, max_turns=4, sampling=sampling
        )

        assert group.status == "delivered"
        assert_exact(to_samples(group), server)
        for completion in group.completions:
            first_prompt = completion.turns[0].prompt_ids
            assert controls(first_prompt) == ["<|im_start|>", "<|im_end|>"] * 2 + ["<|im_start|>"]
            assert f"user\n{prompt}{lines[-1]}<|im_end|>" in decode(first_prompt)
            for turn, following in zip(completion.turns, completion.turns[1:], strict=False):
                answered_turns += 1
                if template == "appending":
                    assert_suffix_is_the_templates(turn)
                else:
                    assert_markers_are_the_templates(completion, following)
    assert answered_turns > 20


def assert_suffix_is_the_templates(turn):
    text, expected = "\n", []
    for reply in turn.messages[1:]:
        opening, closing = ("<tool_response>", "</tool_response>") if reply["role"] == "tool" else ("", "")
        text += f"<|im_start|>user\n{opening}{reply['content']}{closing}<|im_end|>\n"
        expected += filter(None, ["<|im_start|>", opening, closing, "<|im_end|>"])
    assert decode(turn.tool_response_ids) == text + "<|im_start|>assistant\n"
    assert controls(turn.tool_response_ids) == [*expected, "<|im_start|>"]


def assert_markers_are_the_templates(completion, turn):
    before = completion.turns[: next(i for i, other in enumerate(completion.turns) if other is turn)]
    messages = [message for earlier in before for message in earlier.messages]
    found = controls(turn.prompt_ids)
    assert found.count("<|im_end|>") == found.count("<|im_start|>") - 1 == 2 + len(messages)
    assert found.count("<tool_call>") == sum(len(message.get("tool_calls", ())) for message in messages)
    assert "<|endoftext|>" not in found and "<think>" not in found
