import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_schemas import to_samples
from rollout_worker.backends.exchange import ServerSpan
from rollout_worker.backends.policy import PolicyState
from tests.backends.scripts import Gate, PausableServer, calls_once, failing, in_order, outcomes, spans_of
from tests.support.fake_server import Say, hang
from tests.support.harness import ADD, assert_exact, until, worker_here, write_config
from tests.support.tokenizer import EOS


def labelled(*spans):
    versions = [{"version": label, "start": start, "end": end} for start, end, label in spans]
    return Say([10, 11, 12, 13, 14, EOS], choice={"weight_versions": versions})


async def test_an_abort_goes_on_from_its_ids_with_the_rest_of_the_budget(start_worker, server):
    is_paused = True

    def after_the_abort(ask):
        return failing(503)(ask) if is_paused else Say(list(range(20, 40)))

    server.script = in_order(Say([10, 11, 12], "abort"), after_the_abort)
    worker = await start_worker(rollout={"max_retries": 0})
    group_id = await worker.submit(n=1, sampling={"max_tokens": 10})
    await until(lambda: len(server.asks) >= 3)
    await worker.client.pause()
    await worker.client.set_policy(1)
    is_paused = False
    await worker.client.resume()
    group = await worker.reaches(group_id, "ready")

    first, last = server.asks[0], server.asks[-1]
    assert (last.ids, last.body["max_tokens"]) == ([*first.ids, 10, 11, 12], 7)
    (turn,) = group.completions[0].turns
    assert turn.generation_ids.tolist() == [10, 11, 12, *range(20, 27)]
    assert spans_of(turn) == [(0, 3, 0), (3, 10, 1)]
    assert group.completions[0].stop_reason == "max_tokens"
    assert to_samples(group)[0].model_version == 0
    assert_exact(to_samples(group), server)
    assert await outcomes(worker) == {"aborted": 1, "unavailable": len(server.asks) - 2, "ok": 1}


async def test_aborts_use_no_retries_even_with_no_ids(start_worker, server):
    server.script = in_order(Say([], "abort"), Say([10], "abort"), Say([], "abort"), Say([11], "abort"), "hi")
    group = await (await start_worker(rollout={"max_retries": 0})).roll_out(n=1)

    assert group.completions[0].stop_reason == "completed"
    assert len({ask.body["seed"] for ask in server.asks}) == 5
    assert_exact(to_samples(group), server)


async def test_a_tool_call_that_an_abort_split_is_run(start_worker, server):
    server.script = in_order(
        Say('<tool_call>{"name": "add", "argu', "abort"), 'ments": {"a": 2, "b": 3}}</tool_call>', "5"
    )
    group = await (await start_worker(tools=ADD)).roll_out(n=1)

    assert group.completions[0].turns[0].tool_calls[0].result == "5"
    assert_exact(to_samples(group), server)


@pytest.mark.parametrize(("ids", "stop_reason"), [([10, EOS], "completed"), ([10, 11, 12], "max_tokens")])
async def test_an_abort_on_a_turns_last_token_asks_for_no_more(worker, server, ids, stop_reason):
    server.script = Say(ids, "abort")
    group = await worker.roll_out(n=1, sampling={"max_tokens": 3})

    assert (group.completions[0].stop_reason, len(server.asks)) == (stop_reason, 1)


async def test_ids_from_before_an_abort_are_kept_when_the_context_is_then_full(worker, server):
    server.script = in_order(Say([10, 11], "abort"), failing(400, "maximum context length is 9 tokens"))
    group = await worker.roll_out(n=1)

    assert (group.completions[0].stop_reason, group.completions[0].reward) == ("context_limit", 0)
    assert_exact(to_samples(group), server)


async def test_a_paused_server_is_asked_if_it_has_resumed_and_sent_no_more_calls(start_worker, start_server):
    server = await start_server(kind=PausableServer)
    worker = await start_worker([server], rollout={"max_retries": 0})
    server.is_paused = True
    group_id = await worker.submit(n=1)
    await until(lambda: server.pause_probes >= 3)
    assert (await worker.http.get("/readyz")).status_code == 200
    server.is_paused = False

    await worker.reaches(group_id, "ready")
    assert await outcomes(worker) == {"unavailable": 1, "ok": 1}


async def test_groups_do_not_pile_onto_the_first_server_to_resume(start_worker, start_server, monkeypatch):
    monkeypatch.setattr("rollout_worker.backends.pool._SETTLE_S", 20)
    first, second = [await start_server(kind=PausableServer) for _ in range(2)]
    worker = await start_worker([first, second])
    first.is_paused = second.is_paused = True
    group_ids = [accepted.group_id for accepted in await worker.client.submit_many([{"prompt": "a"}] * 4)]
    await until(lambda: first.pause_probes and second.pause_probes)

    first.is_paused = False
    await until(lambda: len(first.served) >= 16)
    second.is_paused = False
    for group_id in group_ids:
        await worker.reaches(group_id, "ready")
    assert (len(first.served), len(second.served)) == (16, 16)


async def test_pause_holds_the_next_turn_and_new_groups_until_resume(start_worker, server):
    server.script = gate = Gate(calls_once)
    worker = await start_worker(tools=ADD)
    running = await worker.submit(n=1)
    await until(lambda: server.open_requests)
    await worker.client.pause()
    waiting = await worker.submit(n=1)
    gate.open()
    await until(lambda: worker.metric("rollout_tool_calls_total"))
    await worker.client.set_policy(1)

    assert (len(server.asks), await worker.metric("rollout_paused")) == (1, 1)
    assert (await worker.client.group(waiting)).status == "queued"
    await worker.client.resume()
    for group_id, versions in ((running, [0, 1]), (waiting, [1, 1])):
        turns = (await worker.reaches(group_id, "ready")).completions[0].turns
        assert [span.version for turn in turns for span in turn.policy_spans] == versions


@pytest.mark.parametrize(
    ("given_spans", "expected"),
    [
        ([(0, 2, "6"), (2, 6, "8")], [(0, 2, 6), (2, 6, 8)]),
        ([(0, 2, 6), (2, 6, "6")], [(0, 6, 6)]),
        ([(0, 2, "step-a"), (2, 6, "step-b")], [(0, 2, 6), (2, 6, 7)]),
        ([(0, 2, "default"), (2, 6, "8")], [(0, 2, 7), (2, 6, 8)]),
        ([(0, 6, "never announced")], [(0, 6, 7)]),
        ([(0, 2, "-3"), (2, 4, "1.5"), (4, 6, "9" * 30)], [(0, 6, 7)]),
        ([], [(0, 6, 7)]),
    ],
)
async def test_spans_follow_the_servers_labels_where_those_are_known(worker, server, given_spans, expected):
    server.script = labelled(*given_spans)
    await worker.client.set_policy(6, label="step-a")
    await worker.client.set_policy(7, label="step-b")
    group = await worker.roll_out(n=1)

    assert spans_of(group.completions[0].turns[0]) == expected
    assert to_samples(group)[0].model_version == expected[0][2]


async def test_unlabelled_tokens_have_the_version_at_dispatch(worker, server):
    server.script = gate = Gate(Say([10, EOS]))
    group_id = await worker.submit(n=1)
    await until(lambda: server.open_requests)
    await worker.client.set_policy(1)
    gate.open()

    assert spans_of((await worker.reaches(group_id, "ready")).completions[0].turns[0]) == [(0, 2, 0)]


LABELS = {"a": 1, "3": 3, 4: 4, "default": 9, None: 9, "-1": 9}
PLACES = st.integers(-3, 25)


@given(st.lists(st.builds(ServerSpan, st.sampled_from(list(LABELS)), PLACES, PLACES)), st.integers(0, 20))
def test_spans_cover_each_token_once_whatever_the_server_says(server_spans, size):
    spans = PolicyState().announce(1, None, "a").spans(server_spans, size, at_dispatch=9)

    assert [index for span in spans for index in range(span.start, span.end)] == list(range(size))
    assert all(span.start < span.end for span in spans)
    assert all(a.version != b.version for a, b in itertools.pairwise(spans))
    for span in spans:
        for index in range(span.start, span.end):
            claims = {LABELS[item.version] for item in server_spans if item.start <= index < item.end}
            assert span.version in (claims or {9})


async def test_a_ready_group_is_stale_at_hand_over_only_beyond_the_limit(start_worker, server):
    worker = await start_worker(delivery={"max_staleness": 2})
    group_ids = []
    for version in (0, 1):
        await worker.client.set_policy(version)
        group_ids.append((await worker.reaches(await worker.submit(), "ready")).group_id)
    await worker.client.set_policy(3)
    lease = await worker.client.lease(max_groups=4, wait_s=0)

    assert [group.group_id for group in lease.groups] == group_ids[1:]
    stale = await worker.client.group(group_ids[0])
    assert (stale.status, to_samples(stale)) == ("stale", [])
    assert "version 0" in stale.reason
    assert await worker.metric("rollout_settled_tokens_total", fate="stale") == server.served_tokens / 2


@pytest.mark.parametrize(("label", "status"), [("7", "stale"), ("8", "delivered")])
async def test_a_waited_for_group_is_judged_by_its_oldest_token(start_worker, server, label, status):
    server.script = labelled((0, 1, label), (1, 6, "10"))
    worker = await start_worker(delivery={"max_staleness": 2})
    await worker.client.set_policy(10)

    assert (await worker.roll_out()).status == status


async def test_running_work_that_cannot_be_fresh_is_cancelled_and_its_connections_closed(
    start_worker, server
):
    server.script = lambda ask: calls_once(ask) if ask.turn == 0 else hang()
    worker = await start_worker(tools=ADD, delivery={"max_staleness": 1})
    rolling = asyncio.create_task(worker.roll_out(group_id="g"))
    await until(lambda: len(server.asks) == 4)
    await worker.client.set_policy(1)
    assert ((await worker.client.group("g")).status, server.open_requests) == ("running", 2)
    await worker.client.set_policy(2)
    group = await rolling

    assert group.status == "stale"
    assert [(item.stop_reason, item.reward) for item in group.completions] == [("cancelled", None)] * 2
    await until(lambda: server.dropped_requests == 2)
    assert await worker.metric("rollout_settled_tokens_total", fate="stale") == server.served_tokens
    assert await worker.metric("rollout_inflight") == 0


async def test_a_group_with_no_tokens_yet_outlives_any_number_of_updates(start_worker, start_server):
    server = await start_server(kind=PausableServer)
    worker = await start_worker([server], delivery={"max_staleness": 0})
    server.is_paused = True
    group_id = await worker.submit(n=1)
    await until(lambda: server.pause_probes)
    await worker.client.set_policy(50)
    server.is_paused = False

    assert to_samples(await worker.reaches(group_id, "ready"))[0].model_version == 50


async def test_a_rollback_makes_newer_ready_leased_and_running_work_stale(worker, server):
    async def ready():
        return (await worker.reaches(await worker.submit(), "ready")).group_id

    await worker.client.set_policy(3)
    acked, older = await ready(), await ready()
    await worker.client.ack(await worker.client.lease(max_groups=1))
    await worker.client.set_policy(4)
    leased, waiting = await ready(), await ready()
    lease = await worker.client.lease(max_groups=2)
    server.script = hang
    running = await worker.submit()
    await until(lambda: server.open_requests == 2)
    await worker.client.set_policy(3)

    for group_id in (leased, waiting):
        assert (await worker.client.group(group_id)).status == "stale"
    assert "rolled back" in (await worker.reaches(running, "stale")).reason
    await until(lambda: server.dropped_requests == 2)
    assert (await worker.client.ack(lease)).group_ids == [older]
    assert (await worker.client.group(acked)).status == "delivered"


async def test_a_model_name_holds_from_its_version_until_another_is_given(worker, server):
    await worker.roll_out(n=1)
    for version, model in ((1, "lora-1"), (2, None), (3, "lora-3")):
        await worker.client.set_policy(version, model=model)
        await worker.roll_out(n=1)

    assert [ask.body["model"] for ask in server.asks] == ["fake", "lora-1", "lora-1", "lora-3"]


async def test_the_cache_salt_changes_with_the_weights_and_only_then(worker, server):
    for version in (0, 0, 1, 0):
        await worker.client.set_policy(version)
        await worker.roll_out(n=1)

    first, repeated, updated, rolled_back = (ask.body["cache_salt"] for ask in server.asks)
    assert first == repeated
    assert len({first, updated, rolled_back}) == 3


async def test_the_cache_salt_can_be_turned_off(start_worker, server):
    await (await start_worker(rollout={"cache_salt": False})).roll_out(n=1)

    assert "cache_salt" not in server.asks[0].body


async def test_the_policy_survives_a_restart_with_its_model_labels_and_salt(tmp_path, server):
    server.script = labelled((0, 6, "step-a"))
    path = write_config(tmp_path, [server])
    async with worker_here(path) as worker:
        await worker.client.set_policy(6, label="step-a")
        await worker.client.set_policy(7, model="lora-7")
        await worker.roll_out(n=1)
    async with worker_here(path) as worker:
        policy = await worker.client.policy()
        group = await worker.roll_out(n=1)
        assert await worker.metric("rollout_policy_version") == 7

    assert (policy.version, policy.model, to_samples(group)[0].model_version) == (7, "lora-7", 6)
    assert len({(ask.body["model"], ask.body["cache_salt"]) for ask in server.asks}) == 1
