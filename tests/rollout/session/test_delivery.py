"""Retries, limits, failures, time and restarts of an agent's session."""

import asyncio

import msgspec
import pytest

from rollout_worker.rollout.session.calls import Refusal
from tests.support import tokenizer
from tests.support.fake_server import Say, hang, http_error, tool_call
from tests.support.harness import assert_exact, until
from tests.support.sessions import call_of, results, said, user

HI = [user("hi")]


async def refusal_of(asking):
    with pytest.raises(Refusal) as raised:
        await asking
    return raised.value


@pytest.mark.parametrize(
    ("first", "second", "is_retry"),
    [
        ({}, {}, False),
        ({}, {"retry_count": 1}, True),
        ({"idempotency_key": "k"}, {"idempotency_key": "k"}, True),
        ({"idempotency_key": "k"}, {"idempotency_key": "other"}, False),
        ({"is_delivered": False}, {}, True),
        ({}, {"retry_count": 1, "max_tokens": 9}, False),
    ],
)
async def test_an_equal_body_is_a_retry_only_with_a_sign_of_one(first, second, is_retry, bench, server):
    async with bench() as attempt:
        replies = [await attempt.ask(HI, **first), await attempt.ask(HI, **second)]

    assert (replies[0] == replies[1]) == is_retry
    assert len(server.asks) == len(attempt.completion.turns) == (1 if is_retry else 2)
    assert_exact(attempt.samples(), server)


async def test_a_retry_joins_the_turn_that_is_still_being_sampled(bench, server):
    may_answer = asyncio.Event()

    async def slow(_):
        await may_answer.wait()
        return "hello"

    server.script = slow
    async with bench() as attempt:
        with attempt.session.call(call_of(HI)):
            await until(lambda: server.asks)
        retry = asyncio.create_task(attempt.ask(HI))
        may_answer.set()
        await retry

    assert len(server.asks) == len(attempt.completion.turns) == 1


async def test_a_turn_that_was_not_written_is_discarded_unless_it_is_used(bench, server):
    server.script = lambda ask: f"r{ask.number}"
    async with bench() as attempt:
        used = await attempt.ask(HI, is_delivered=False)
        await attempt.ask([*HI, said(used), user("lost")], is_delivered=False)
        await attempt.ask([*HI, said(used), user("kept")])

    assert attempt.reasons() == ["first", None]
    (lost,) = attempt.completion.discarded_turns
    assert (lost.messages[0]["content"], lost.parent, lost.prompt_messages) == ("r1", 0, [user("lost")])


async def test_the_end_refuses_waiting_calls_and_keeps_their_tokens(bench, server):
    server.script = lambda ask: hang() if ask.number else Say("par", "abort")
    async with bench() as attempt:
        waiting = asyncio.create_task(attempt.ask(HI))
        await until(lambda: len(server.asks) == 2)

    assert [(await refusal_of(item)).kind for item in (waiting, attempt.ask(HI))] == ["closed"] * 2
    (partial,) = attempt.completion.discarded_turns
    assert len(partial.generation_ids) == attempt.route.tokens == len(tokenizer.encode("par"))
    assert (attempt.completion.turns, attempt.completion.messages) == ([], [])


async def test_max_turns_counts_parallel_calls_and_not_retries(bench, server):
    async with bench(max_turns=2) as attempt:
        outcomes = await asyncio.gather(*(attempt.ask(HI) for _ in range(3)), return_exceptions=True)
        assert await attempt.ask(HI, retry_count=1) == outcomes[1]

    assert (outcomes[2].kind, attempt.session.limit, len(server.asks)) == ("max_turns", "max_turns", 2)


async def test_an_overflow_is_the_end_only_if_the_agent_does_not_get_past_it(bench):
    async with bench(max_turns=2) as attempt:
        first = await attempt.ask(HI)
        refusal = await refusal_of(attempt.ask([*HI, said(first), user("x y " * 3000)]))
        assert attempt.session.limit == attempt.session.stop_reason == "context_limit"
        await attempt.ask([*HI, said(first), user("short")])

    assert refusal.message.startswith("This model's maximum context length is 4096 tokens")
    assert (attempt.session.limit, attempt.session.failure, attempt.reasons()) == (
        None,
        None,
        ["first", None],
    )


@pytest.mark.parametrize(("bound", "value"), [("MAX_SESSION_BYTES", 100), ("MAX_REFUSED_CALLS", 0)])
async def test_a_sessions_size_and_calls_are_bounded(bound, value, bench, monkeypatch):
    monkeypatch.setattr(f"rollout_worker.rollout.session.agent.{bound}", value)
    async with bench(max_turns=2) as attempt:
        await refusal_of(attempt.ask([user("x y " * 3000)]))
        await attempt.ask(HI)
        assert (await refusal_of(attempt.ask(HI))).kind == attempt.session.limit == "max_turns"


async def test_a_call_that_failed_for_good_fails_the_session_and_names_no_server(bench, server):
    server.script = lambda _: http_error(400)
    async with bench() as attempt:
        refusals = [await refusal_of(attempt.ask(HI)) for _ in range(2)]

    assert [(item.kind, server.label in item.message) for item in refusals] == [("failed", False)] * 2
    assert "planted failure" in attempt.session.failure
    assert len(server.asks) == 1


@pytest.mark.parametrize("asks_again", [False, True])
async def test_an_agent_that_gives_up_in_a_pause_is_not_scored(asks_again, bench):
    async with bench() as attempt:
        await attempt.ask([user("before")])
        bench.pool.set_paused(True)
        with attempt.session.call(call_of(HI)):
            await asyncio.sleep(0)
        bench.pool.set_paused(False)
        if asks_again:
            await attempt.ask(HI)

    assert ("gave up" in (attempt.session.failure or "")) != asks_again


async def test_an_agent_that_ends_in_a_pause_before_its_hang_up_is_seen_is_not_scored(bench):
    async with bench() as attempt:
        await attempt.ask([user("before")])
        bench.pool.set_paused(True)
        attempt.session.call(call_of(HI)).__enter__()
        await asyncio.sleep(0)

    assert "gave up" in attempt.session.failure


@pytest.mark.parametrize("is_paused", [False, True])
async def test_an_agent_that_gives_up_while_a_paused_server_keeps_its_call_is_not_scored(
    is_paused, bench, server, monkeypatch
):
    async def answer():
        await asyncio.sleep(0.01)  # the agent has ended by then
        return is_paused

    monkeypatch.setattr(bench.pool.servers[0], "is_paused", answer)
    async with bench() as attempt:
        await attempt.ask([user("before")])
        server.script = hang
        with attempt.session.call(call_of(HI)):
            await until(lambda: len(server.asks) == 2)

    assert ("gave up" in (attempt.session.failure or "")) == is_paused


async def test_overlapping_calls_count_each_instant_once(bench, server):
    async def slow(_):
        await until(lambda: len(server.asks) == 3)
        await asyncio.sleep(0.05)
        return "hello"

    server.script = slow
    async with bench() as attempt:
        await asyncio.sleep(0.05)
        await asyncio.gather(*(attempt.ask(HI) for _ in range(3)))
    total_s, timing = attempt.clock.timing()

    assert sum(msgspec.structs.astuple(timing)) == pytest.approx(total_s)
    assert timing.agent_s >= 0.045
    assert 0.045 <= timing.generation_s < sum(turn.generation_duration_s for turn in attempt.completion.turns)


class Disk(list):
    async def store(self, entry):
        self.append(entry)


@pytest.mark.parametrize("was_received", [True, False])
async def test_a_session_goes_on_from_its_journal_whenever_the_kill_came(was_received, bench, server):
    server.script, disk = tool_call("add", a=2, b=3), Disk()
    async with bench(journal=disk.store, sampling={"seed": 1}) as before:
        first = await before.ask(HI)
        messages = [*HI, said(first), *results(first)]
        second = await before.ask(messages)
        at_kill = disk[::-1]  # the last turn is stored, and not yet marked

    async with bench(entries=at_kill, sampling={"seed": 1}) as after:
        if not was_received:
            assert await after.ask(messages) == second
            third = await after.ask([*messages, said(second), *results(second)])
            assert third.tool_calls[0].id == "call00003"

    assert after.reasons() == ["first", None] + [None] * (not was_received)
    assert len({ask.body["seed"] for ask in server.asks}) == len(server.asks)
    assert after.route.tokens == server.served_tokens
    assert after.completion.started_at == pytest.approx(after.completion.turns[0].started_at, abs=1e-3)
    total_s, timing = after.clock.timing()
    assert sum(msgspec.structs.astuple(timing)) == pytest.approx(total_s)
    assert_exact(after.samples(), server)


async def test_a_failure_and_a_limit_outlive_a_restart(bench, server):
    server.script, disk = lambda _: http_error(400), Disk()
    async with bench(journal=disk.store) as before:
        await refusal_of(before.ask([user("x y " * 3000)]))
        await refusal_of(before.ask(HI))

    session = bench(entries=disk).session
    assert (session.limit, session.failure) == ("context_limit", before.session.failure)


async def test_a_turn_that_cannot_be_stored_is_not_sent(bench):
    async def full(_):
        raise OSError("no space left")

    async with bench(journal=full) as attempt:
        assert (await refusal_of(attempt.ask(HI))).kind == "failed"

    assert "no space left" in attempt.session.failure
    assert len(attempt.completion.discarded_turns) == 1
