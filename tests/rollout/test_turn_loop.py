import numpy as np
import pytest

from rollout_schemas import to_samples
from tests.support.fake_server import Say, http_error, tool_call
from tests.support.harness import ADD, assert_exact
from tests.support.tokenizer import EOS, decode, encode


def calls_once(ask):
    return tool_call("add", a=2, b=3) if ask.turn == 0 else "It is 5."


async def test_a_tool_rollout_is_recorded_turn_by_turn(start_worker, server):
    server.script = calls_once
    group = await (await start_worker(tools=ADD)).roll_out("Add 2 and 3.")

    completion = group.completions[0]
    first, second = completion.turns
    assert (group.status, completion.stop_reason, completion.truncated) == ("delivered", "completed", False)
    assert decode(first.prompt_ids).endswith("Add 2 and 3.<|im_end|>\n<|im_start|>assistant\n")
    assert second.prompt_ids is None
    (call,) = first.tool_calls
    assert (call.name, call.arguments, call.result, call.failed) == ("add", {"a": 2, "b": 3}, "5", False)
    assert [message["role"] for message in completion.messages] == ["assistant", "tool", "assistant"]
    assert first.messages[0]["tool_calls"][0]["id"] == call.tool_call_id == first.messages[1]["tool_call_id"]
    assert second.messages == [{"role": "assistant", "content": "It is 5."}]
    durations = first.generation_duration_s + first.tool_execution_duration_s + second.generation_duration_s
    assert 0 < durations <= completion.total_duration_s
    assert_exact(to_samples(group), server)


async def test_a_word_sampled_as_two_ids_stays_two_ids(start_worker, server):
    split = encode("hel") + encode("lo")
    assert split != encode("hello")
    sampled = [*split, *encode(tool_call("add", a=1, b=1)), EOS]
    server.script = lambda ask: Say(sampled) if ask.turn == 0 else "done"
    await (await start_worker(tools=ADD)).roll_out(n=1)

    first, second = (ask.ids for ask in server.asks)
    assert second[: len(first) + len(sampled)] == first + sampled


async def test_one_end_of_turn_token_is_followed_by_the_templates_newline(start_worker, server):
    server.script = calls_once
    group = await (await start_worker(tools=ADD)).roll_out(n=1)

    turn, (sample,) = group.completions[0].turns[0], to_samples(group)
    suffix = "\n<|im_start|>user\n<tool_response>5</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert turn.tool_response_ids.tolist() == encode(suffix)
    end = len(turn.prompt_ids) + len(turn.generation_ids)
    assert sample.input_ids[end - 1 : end + 1].tolist() == [EOS, *encode("\n")]
    assert sample.completion_mask[end - 1 : end + 1].tolist() == [1, 0]


async def test_a_turn_that_a_stop_string_ended_is_closed_by_the_template(start_worker, server):
    call = encode(tool_call("add", a=2, b=3))
    server.script = lambda ask: Say(call if ask.turn == 0 else encode("five STOP!"))
    worker = await start_worker(tools=ADD)
    group = await worker.roll_out(n=1, sampling={"stop": ["</tool_call>", " STOP"]})

    first, second = group.completions[0].turns
    assert first.tool_calls[0].result == "5"
    assert first.tool_response_ids[0] == EOS
    assert second.messages[0]["content"] == "five"
    assert_exact(to_samples(group), server)


async def test_every_sampling_field_is_sent_with_a_seed_of_its_own(start_worker, server):
    server.script = calls_once
    worker = await start_worker(tools=ADD, sampling={"extra": {"priority": 1, "min_tokens": 2}})
    group = await worker.roll_out(n=4, sampling={"max_tokens": 99, "extra": {"priority": 7}})

    expected = {
        "max_tokens": 99,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "min_p": 0,
        "repetition_penalty": 1,
    }
    expected |= {"priority": 7, "min_tokens": 2, "model": "fake", "return_token_ids": True, "logprobs": 0}
    assert all(expected.items() <= ask.body.items() for ask in server.asks)
    seeds = sorted(ask.body["seed"] for ask in server.asks)
    assert len(seeds) == 8 and min(np.diff(seeds)) > 1024
    assert group.sampling["max_tokens"] == 99


async def test_a_seed_makes_each_calls_seed_repeatable(worker, server):
    for seed in (1, 1, 2):
        await worker.roll_out(n=3, sampling={"seed": seed})
    first, again, other = ({ask.body["seed"] for ask in server.asks[i : i + 3]} for i in (0, 3, 6))
    assert first == again and len(first | other) == 6


async def test_reshaped_sampling_is_recorded_and_warned_of_once(worker, caplog):
    await worker.roll_out()
    assert "processed" not in caplog.text
    group = await worker.roll_out(sampling={"temperature": 0.7})
    await worker.roll_out(sampling={"top_p": 0.9})
    assert group.sampling["temperature"] == 0.7
    assert sum("raw" in message and "processed" in message for message in caplog.messages) == 1


async def test_max_turns_truncates_and_leaves_the_last_call_unrun(start_worker, server):
    server.script = tool_call("add", a=1, b=1)
    group = await (await start_worker(tools=ADD)).roll_out(max_turns=2)

    for completion in group.completions:
        assert (completion.stop_reason, completion.truncated) == ("max_turns", True)
        assert [len(turn.tool_calls) for turn in completion.turns] == [1, 0]
        assert completion.reward is not None
    assert to_samples(group)[0].metrics["rollout/truncated"] == 1


@pytest.mark.parametrize("finish", ["length", "repetition"])
async def test_a_turn_that_was_cut_off_runs_no_tools(start_worker, server, finish):
    ids = encode(tool_call("add", a=1, b=1) + " and")
    server.script = Say(ids, finish)
    group = await (await start_worker(tools=ADD)).roll_out(n=1, sampling={"max_tokens": len(ids)})

    (completion,) = group.completions
    assert (completion.stop_reason, completion.truncated) == ("max_tokens", True)
    assert completion.messages == [{"role": "assistant", "content": decode(ids)}]
    assert (completion.turns[0].tool_calls, completion.turns[0].finish_reason) == ([], finish)


async def test_a_stop_token_as_the_last_allowed_token_is_no_truncation(worker):
    group = await worker.roll_out(sampling={"max_tokens": len(encode("hello")) + 1})
    assert [completion.stop_reason for completion in group.completions] == ["completed"] * 2


async def prompt_size(worker, server, **request):
    await worker.roll_out(n=1, max_turns=1, **request)
    return len(server.asks.pop().ids)


async def test_near_the_contexts_end_only_the_room_that_is_left_is_asked_for(start_worker, server):
    size = await prompt_size(await start_worker(server={"data_dir": "other"}), server)
    server.script = "word " * 50
    worker = await start_worker(model={"max_context": size + 4})
    group = await worker.roll_out(n=1, sampling={"max_tokens": 16})

    assert [ask.body["max_tokens"] for ask in server.asks] == [4]
    assert (group.completions[0].stop_reason, group.completions[0].truncated) == ("context_limit", True)


async def test_history_past_the_servers_context_keeps_the_earlier_turns(start_worker, server):
    size = await prompt_size(await start_worker(tools=ADD, server={"data_dir": "other"}), server)
    server.served.clear()
    server.script, server.max_model_len = calls_once, size + len(encode(tool_call("add", a=2, b=3))) + 3
    group = await (await start_worker(tools=ADD)).roll_out(n=1)

    (completion,) = group.completions
    assert (completion.stop_reason, len(completion.turns), len(server.asks)) == ("context_limit", 1, 1)
    assert completion.reward is not None
    assert_exact(to_samples(group), server)


@pytest.mark.parametrize(
    "refusal", [http_error(400, "This model's maximum context length is 64 tokens."), Say([5, 6], "length")]
)
async def test_a_context_limit_that_only_the_server_knows_is_not_retried(start_worker, server, refusal):
    server.script = lambda ask: calls_once(ask) if ask.turn == 0 else refusal
    group = await (await start_worker(tools=ADD)).roll_out(n=1)
    assert (group.status, group.completions[0].stop_reason, len(server.asks)) == (
        "delivered",
        "context_limit",
        2,
    )


@pytest.mark.parametrize("words", [200, 60_000])
async def test_a_prompt_that_fills_the_context_fails_with_the_reason(start_worker, server, words):
    group = await (await start_worker(model={"max_context": 64})).roll_out("word " * words)
    assert (group.status, server.asks) == ("failed", [])
    assert "the context holds 64" in group.reason


@pytest.mark.parametrize(
    ("say", "complaint"),
    [
        (Say([5, EOS], choice={"logprobs": {"token_logprobs": [-1, None]}}), "token 1 is null"),
        (Say([5, EOS], choice={"logprobs": {"token_logprobs": [-9999.0, -1]}}), "token 0 is -9999"),
        (Say([5, EOS], choice={"logprobs": {"token_logprobs": [-1, 3.5]}}), "token 1 is 3.5"),
        (Say([5, EOS], choice={"logprobs": {"token_logprobs": [-1]}}), "1 logprobs for 2 token ids"),
        (Say([5, EOS], choice={"logprobs": None}), "no logprobs"),
        (Say([5, EOS], choice={"token_ids": None}), "no token ids"),
        (Say([5, EOS], choice={"token_ids": [2**40, -1]}), "no vocabulary has"),
        (Say([5, EOS], choice={"finish_reason": "melted"}), "'melted'"),
        (Say([5, 6, 7, 8, EOS], usage={"completion_tokens": 8}), "5 token ids, but its usage says 8"),
        (Say([5, EOS], usage={"prompt_tokens": 3}), "saw 3 prompt tokens"),
        (Say([]), "no token ids"),
    ],
)
async def test_a_reply_that_cannot_be_trained_on_fails_only_its_rollout(worker, server, say, complaint):
    server.script = lambda ask: say if ask.number == 0 else "hello"
    group = await worker.roll_out(n=3)

    (failed,) = (completion for completion in group.completions if completion.stop_reason == "error")
    assert complaint in failed.error
    assert (failed.reward, failed.advantage, failed.turns, failed.truncated) == (None, None, [], False)
    assert (len(to_samples(group)), len(server.asks)) == (2, 3)


async def test_ids_beyond_the_tokenizers_vocabulary_are_kept_and_have_no_text(worker, server):
    server.script = Say([*encode("hello"), *range(800, 830), EOS])
    group = await worker.roll_out(n=1)
    assert group.completions[0].messages[0]["content"] == decode([*encode("hello"), *range(800, 806)])
    assert_exact(to_samples(group), server)
