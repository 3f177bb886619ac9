import numpy as np
import pytest
from aiohttp import web

from rollout_schemas import to_samples
from tests.backends.responses_servers import (
    GymResponses,
    HostedResponses,
    VllmResponses,
    captured,
    has_tool_result,
    message_item,
    replay,
)
from tests.backends.scripts import failing, in_order, outcomes, spans_of
from tests.support.fake_server import Say, tool_call
from tests.support.harness import ADD, assert_exact, target
from tests.support.tokenizer import EOS, decode, encode


def calls_once(ask):
    return "It is 5." if has_tool_result(ask) else tool_call("add", a=2, b=3)


@pytest.fixture
def start(start_server, start_worker):
    async def start(script, server_kind=VllmResponses, kind="responses", eval_only=False, **options):
        server = await start_server(script, kind=server_kind)
        backend = {"kind": kind, "url": f"{server.url}/v1", "eval_only": eval_only}
        return server, await start_worker(backends=[backend], **options)

    return start


async def test_a_real_vllm_reply_gives_its_ids_and_logprobs(start):
    _, worker = await start(replay("vllm-0.33.0-responses_token_ids"))
    await worker.client.set_policy(3)
    (turn,) = (await worker.roll_out(n=1)).completions[0].turns

    body = captured("vllm-0.33.0-responses_token_ids")["body"]
    logprobs = [entry["logprob"] for entry in body["output"][0]["content"][0]["logprobs"]]
    assert turn.prompt_ids.tolist() == body["input_messages"][0]["tokens"]
    assert turn.generation_ids.tolist() == body["output_messages"][0]["tokens"]
    assert turn.generation_logprobs.tolist() == np.float32(logprobs).tolist()
    assert (turn.finish_reason, spans_of(turn)) == ("stop", [(0, 8, 3)])


@pytest.mark.parametrize("server_kind", [VllmResponses, GymResponses])
async def test_a_tool_rollout_is_one_exact_sample(start, server_kind):
    server, worker = await start(calls_once, server_kind, tools=ADD)
    group = await worker.roll_out()

    first, second = group.completions[0].turns
    assert (first.tool_calls[0].arguments, first.tool_calls[0].result) == ({"a": 2, "b": 3}, "5")
    assert decode(first.tool_response_ids) == "\n<|im_start|>tool\n5<|im_end|>\n<|im_start|>assistant\n"
    assert (second.prompt_ids, second.messages[0]["content"]) == (None, "It is 5.")
    assert len(to_samples(group)) == 2
    assert_exact(to_samples(group), server)


async def test_vllm_is_asked_for_raw_text_with_ids_and_every_sampling_field(start):
    server, worker = await start("hello", tools=ADD, model={"chat_template_kwargs": {"thinking": False}})
    await worker.roll_out(n=1, sampling={"max_tokens": 9})

    expected = {
        "max_output_tokens": 9,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "repetition_penalty": 1,
        "tool_choice": "none",
        "enable_response_messages": True,
        "include": ["message.output_text.logprobs"],
        "chat_template_kwargs": {"thinking": False},
    }
    body = server.asks[0].body
    assert {key: body[key] for key in expected} == expected
    assert {"seed", "cache_salt"} <= body.keys()


async def test_nemo_gym_refuses_vllms_fields_once_and_gets_its_items_back_whole(start):
    server, worker = await start(calls_once, GymResponses, tools=ADD, rollout={"max_retries": 0})
    await worker.roll_out(n=1, sampling={"top_k": -1})

    assert await outcomes(worker) == {"wrong_dialect": 1, "ok": 2}
    _, call, result = server.asks[1].body["input"]
    assert (call["prompt_token_ids"], call["generation_token_ids"]) == server.served[0]
    assert result == {"type": "function_call_output", "call_id": "call_1", "output": "5"}


async def test_a_setting_that_nemo_gym_cannot_take_is_an_error_that_names_it(start):
    _, worker = await start("hello", GymResponses)
    group = await worker.roll_out(n=1, sampling={"top_k": 20})

    assert group.status == "failed"
    assert "top_k" in group.reason


async def test_nemo_gyms_empty_answer_to_a_long_prompt_is_the_context_limit(start):
    empty = {
        "output": [message_item("")],
        "incomplete_details": {"reason": "max_output_tokens"},
        "usage": None,
    }
    script = in_order(calls_once, lambda _: web.json_response(empty | {"status": "incomplete"}))
    server, worker = await start(script, GymResponses, tools=ADD)
    group = await worker.roll_out(n=1)

    assert (group.completions[0].stop_reason, group.completions[0].reward) == ("context_limit", 0)
    assert_exact(to_samples(group), server)


async def test_an_error_that_quotes_the_request_does_not_change_how_others_are_asked(start):
    quoting = failing(400, "1 validation error: {'input': 'an unexpected guest', 'seed': 5}")
    server, worker = await start(lambda ask: quoting(ask) if "bad" in str(ask.body["input"]) else "hello")

    assert (await worker.roll_out("bad", n=1)).status == "failed"
    assert (await worker.roll_out(n=1)).status == "delivered"
    assert server.asks[-1].body["enable_response_messages"]


async def test_a_prompt_that_does_not_extend_the_sampled_ids_starts_a_new_sample(start):
    split = [*encode("hel"), *encode("lo"), *encode(tool_call("add", a=2, b=3)), EOS]
    server, worker = await start(in_order(Say(split), "five"), tools=ADD)
    group = await worker.roll_out(n=1)

    first, second = group.completions[0].turns
    assert (len(first.tool_response_ids), second.prompt_ids.tolist()) == (0, server.served[1][0])
    assert len(to_samples(group)) == 2
    assert_exact(to_samples(group), server)
    assert await worker.metric("rollout_history_rewrites_total") == 1


async def test_a_real_aborted_reply_is_not_taken_for_a_whole_one(start):
    server, worker = await start(in_order(replay("vllm-0.33.0-pause_abort_inflight_responses"), "hello"))
    group = await worker.roll_out(n=1)

    assert_exact(to_samples(group), server)
    assert await outcomes(worker) == {"aborted": 1, "ok": 1}
    assert await worker.metric("rollout_generated_tokens_total") == 3 + server.served_tokens
    assert await worker.metric("rollout_settled_tokens_total") == 3 + server.served_tokens


@pytest.mark.parametrize(
    "say", [Say([10, 11], "abort"), Say([], "abort"), Say("a", choice={"status": "cancelled"})]
)
async def test_a_call_that_is_aborted_every_time_is_an_error(start, say):
    _, worker = await start(say, rollout={"max_retries": 1})
    (completion,) = (await worker.roll_out(n=1)).completions

    assert (completion.stop_reason, completion.reward, completion.turns) == ("error", None, [])
    assert "broke the reply off (tried 2 times)" in completion.error


async def test_a_stop_string_ends_a_turn_that_has_no_stop_token(start):
    server, worker = await start(Say(encode("five STOP")))
    group = await worker.roll_out(n=1, sampling={"stop": [" STOP"]})

    assert group.completions[0].messages == [{"role": "assistant", "content": "five"}]
    assert_exact(to_samples(group), server)


@pytest.mark.parametrize(("size", "stop_reason"), [(4, "max_tokens"), (2, "context_limit")])
async def test_a_cut_turn_says_what_cut_it(start, size, stop_reason):
    server, worker = await start(Say([10] * size, "length"))
    group = await worker.roll_out(n=1, sampling={"max_tokens": 4})

    assert (group.completions[0].stop_reason, group.completions[0].truncated) == (stop_reason, True)
    assert_exact(to_samples(group), server)


async def test_a_real_refusal_of_a_long_prompt_keeps_the_earlier_turns(start):
    script = in_order(calls_once, replay("vllm-0.33.0-error_responses_context"))
    server, worker = await start(script, tools=ADD)
    group = await worker.roll_out(n=1)

    assert (group.completions[0].stop_reason, len(server.asks)) == ("context_limit", 2)
    assert_exact(to_samples(group), server)


@pytest.mark.parametrize(
    ("kind", "capture", "words"),
    [
        ("responses", "vllm-0.33.0-responses_tools_auto_full", 'gives no logprobs; kind = "vllm" does'),
        ("responses", "vllm-0.33.0-responses_multibyte", 'gives no logprobs; kind = "vllm" does'),
        ("responses", "llama.cpp-b9222-responses_logprobs_include_only", "eval_only = true"),
        (
            "vllm",
            "llama.cpp-b9222-completions_multibyte",
            "no token ids, so this server cannot give training",
        ),
        ("responses", "transformers-5.20.2-responses_logprobs", "streams its reply"),
        ("vllm", "transformers-5.20.2-completions_token_prompt", "it takes no token ids"),
    ],
)
async def test_a_real_reply_that_cannot_be_trained_on_says_why(start, kind, capture, words):
    _, worker = await start(replay(capture), kind=kind)
    group = await worker.roll_out(n=1)

    assert (group.status, to_samples(group)) == ("failed", [])
    assert words in group.reason
    assert await outcomes(worker) == {"protocol": 1}


async def test_a_hosted_api_is_timed_scored_and_marked_with_no_tokenizer_and_no_sample(start):
    code = """
    async def says_five(completions, completion_ids, **_):
        assert not any(completion_ids)
        return [float("5" in messages[-1]["content"]) for messages in completions]
    """
    server, worker = await start(
        calls_once,
        HostedResponses,
        eval_only=True,
        model={"name": "hosted-model", "tokenizer": None},
        tools=ADD,
        code=code,
        rewards={"five": target("says_five")},
    )
    group = await worker.roll_out()

    assert (group.status, group.eval_only, await worker.client.samples(group.group_id)) == (
        "delivered",
        True,
        [],
    )
    assert [completion.reward for completion in group.completions] == [1, 1]
    first, second = group.completions[0].turns
    assert (first.tool_calls[0].tool_call_id, first.tool_calls[0].result) == ("call_1", "5")
    assert second.messages == [{"role": "assistant", "content": "It is 5.", "reasoning_content": "Hm."}]
    assert (len(second.generation_ids), second.generation_duration_s > 0) == (0, True)
    assert await outcomes(worker) == {"ok": 4}
    assert await worker.metric("rollout_settled_tokens_total", fate="delivered") == server.served_tokens


async def test_llama_cpp_serves_evaluation_and_its_cut_turn_is_truncated(start):
    _, worker = await start(replay("llama.cpp-b9222-responses_logprobs_include_only"), eval_only=True)
    (completion,) = (await worker.roll_out(n=1, sampling={"max_tokens": 3})).completions

    assert completion.messages == [{"role": "assistant", "content": "The capital of"}]
    assert (completion.stop_reason, completion.reward) == ("max_tokens", 0)


async def test_evaluation_ignores_ids_that_a_server_gives_unasked(start):
    _, worker = await start("hello", eval_only=True)
    group = await worker.roll_out(n=1)

    assert (group.completions[0].messages[0]["content"], to_samples(group)) == ("hello", [])


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "protocol"),
        ({"status": "failed", "error": {"message": "planted"}}, "server_error"),
        ({"output": [{"type": "reasoning", "summary": ["not a part"]}]}, "protocol"),
    ],
)
async def test_a_reply_that_did_not_finish_is_never_scored(start, fields, outcome):
    say = Say("hello", choice=fields)
    _, worker = await start(say, HostedResponses, eval_only=True, rollout={"max_retries": 0})
    (completion,) = (await worker.roll_out(n=1)).completions

    assert (completion.stop_reason, completion.reward) == ("error", None)
    assert await outcomes(worker) == {outcome: 1}
