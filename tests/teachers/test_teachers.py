"""Teacher logprobs, from a scripted teacher."""

import asyncio
import json
import time

import msgspec
import numpy as np
import pytest
from aiohttp import web

from rollout_schemas import to_json, to_samples
from rollout_worker.client import WorkerError
from rollout_worker.commands.doctor import examine
from rollout_worker.config import load_config
from rollout_worker.errors import SetupError
from rollout_worker.integrations.trl.requests import require_fit_for_async
from rollout_worker.store.paired_tasks import RunTotals, paired_tasks
from rollout_worker.tasks.aggregating import aggregate_file, aggregate_rows
from rollout_worker.viewer.summaries import GroupOutline, summary_of
from tests.support import tokenizer
from tests.support.collector import Collector, assert_is_tree, named
from tests.support.fake_server import hang, http_error, tool_call
from tests.support.harness import ADD, assert_exact, command, target, until, worker_here, write_config
from tests.support.scoring_server import ScoringServer, logprob_at
from tests.support.small_agents import ASK, only_here

SHIFT = 0.5
BRANCHING_AGENT = f"""{ASK}
def agent(prompt, base_url, api_key):
    chat(base_url, api_key, list(prompt), 2)
    ask(base_url, api_key, [{{"role": "user", "content": "something else"}}])
"""


@pytest.fixture
async def teacher(start_server):
    return await start_server(kind=ScoringServer, shift=SHIFT)


def section(teacher, **settings):
    return {"big": {"url": teacher.url, "model": "big", **settings}}


def assert_taught(samples):
    assert samples
    for sample in samples:
        expected = [logprob_at(SHIFT, *item) for item in enumerate(sample.input_ids.tolist())]
        assert np.array_equal(sample.teacher_log_probs, expected * sample.completion_mask)


def failing_once(answer):
    answers = [answer]
    return lambda ids: answers.pop() if answers else None


@pytest.mark.parametrize("kind", ["vllm", pytest.param("sglang", marks=only_here)])
async def test_each_sampled_token_gets_its_teachers_logprob(kind, start_worker, server, teacher):
    server.script = lambda ask: "3" if ask.turn == 2 else tool_call("add", a=1, b=ask.number)
    worker = await start_worker(tools=ADD, teachers=section(teacher, kind=kind))
    group = await worker.roll_out(teacher="big", max_turns=3)

    assert (group.teacher, [item.reward for item in group.completions]) == ("big", [0, 1])
    assert_taught(samples := to_samples(group))
    assert_exact(samples, server)
    assert group.metrics["teacher_kl"] == await worker.metric("rollout_teacher_kl") == SHIFT
    assert await worker.metric("rollout_teacher_tokens_total") == sum(len(item.input_ids) for item in samples)
    assert summary_of(msgspec.json.decode(to_json(group), type=GroupOutline)).reward == 0.5
    assert aggregate_rows([json.loads(to_json(group))])["keys"]["completions.reward"]["numbers"]
    assert "metrics.reward" in aggregate_rows([json.loads(to_json(samples[0]))])["keys"]
    assert to_samples(await worker.roll_out())[0].teacher_log_probs is None


@only_here
async def test_a_teacher_alone_is_enough_and_its_zeros_are_no_rewards(start_worker, teacher, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "hi", "teacher": "Ms Honey"}\n')
    worker = await start_worker(
        rewards={},
        teachers=section(teacher),
        tasks={"all": {"path": "tasks.jsonl", "teacher": "big", "n": 2}},
        scoring={"drop_zero_variance": True},
        health={},
    )
    (group,) = (await worker.client.lease(wait_s=60)).groups

    assert group.data == {"teacher": "Ms Honey"}
    assert [(item.reward, item.rewards, item.advantage) for item in group.completions] == [(0, {}, 0)] * 2
    assert_taught(to_samples(group))
    with pytest.raises(ValueError, match="TRL would not see"):
        require_fit_for_async(group, 1.0)
    (tmp_path / "out.jsonl").write_bytes(to_json(group) + b"\n")
    runs = RunTotals(tmp_path / "out.jsonl"), RunTotals(tmp_path / "out.jsonl")
    assert [task.scored for pair in paired_tasks(*runs, False) for task in pair] == [0, 0]
    listed = summary_of(msgspec.json.decode(to_json(group), type=GroupOutline))
    assert (listed.reward, listed.spread, listed.unscored) == (None, None, "{}")
    aggregates = aggregate_file(tmp_path / "out.jsonl")
    assert aggregates["pass_at_k"] is None and "completions.reward" not in aggregates["keys"]
    assert "metrics.reward" not in aggregate_rows([json.loads(to_json(to_samples(group)[0]))])["keys"]
    stats = await worker.client.stats()
    assert stats["health"]["groups"] == stats["filter"]["groups"] == 0
    assert stats["recent_groups"]["reward_mean"] is stats["recent_groups"]["zero_variance"] is None
    for request, words in (
        ({"teacher": "bog"}, "teacher: 'bog' is not configured"),
        ({}, "may name a teacher"),
        ({"teacher": "big", "purpose": "eval"}, "nothing would score"),
    ):
        with pytest.raises(WorkerError, match=words):
            await worker.roll_out(**request)


@only_here
async def test_each_of_an_agents_chains_is_scored(start_worker, teacher):
    worker = await start_worker(
        code=BRANCHING_AGENT, agents={"agent": target("agent")}, rewards={}, teachers=section(teacher)
    )
    group = await worker.roll_out(n=1, agent="agent", teacher="big", max_turns=3)
    samples = to_samples(group)
    assert len(samples) == 2, group.reason
    assert_taught(samples)


@only_here
async def test_a_failed_call_yields_no_sample(start_worker, teacher):
    def reply(entries):
        return lambda ids: web.json_response({"choices": [{"prompt_logprobs": entries(ids)}]})

    worker = await start_worker(teachers=section(teacher, max_concurrency=1))
    for words, fault in {
        "HTTP 400": lambda ids: http_error(400),
        "has 0 prompt logprobs": reply(lambda ids: None),
        "is missing": reply(lambda ids: [{token + 1: {"logprob": -1}} for token in ids]),
        "is -9999": reply(lambda ids: [{token: {"logprob": -9999.0}} for token in ids]),
        "is 7": reply(lambda ids: [{token: {"logprob": 7}} for token in ids]),
    }.items():
        faults = [fault]
        teacher.on_score = lambda ids, faults=faults: faults.pop()(ids) if faults else None
        group = await worker.roll_out(n=3, teacher="big")
        lost = group.completions[0]
        assert (lost.reward, lost.advantage, lost.turns[0].teacher_logprobs) == (None, None, None)
        assert lost.error.startswith("teacher big: ") and words in lost.error
        assert [sample.completion_index for sample in to_samples(group)] == [1, 2]
    (warning,) = (await worker.client.stats())["warnings"]
    assert (warning["kind"], warning["name"], warning["count"]) == ("teacher", "big", 5)


@only_here
async def test_rescoring_makes_no_sample_that_lacks_teacher_logprobs(start_worker, teacher, tmp_path):
    worker = await start_worker(teachers=section(teacher), scoring={"drop_zero_variance": True})
    teacher.on_score = failing_once(http_error(400))
    groups = [await worker.roll_out(n=3, teacher="big"), await worker.roll_out(teacher="big", rewards=[])]
    (tmp_path / "in.jsonl").write_bytes(b"".join(to_json(group) + b"\n" for group in groups))
    code, output = await command("rescore", "in.jsonl", "--out", "out.jsonl", cwd=tmp_path)

    assert code == 0, output
    rewarded, alone = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [item["reward"] for item in rewarded["completions"]].count(None) == 1
    assert (alone["status"], [item["reward"] for item in alone["completions"]]) == ("delivered", [0, 0])


@only_here
async def test_a_shorter_context_is_warned_of_and_fails_what_does_not_fit(start_worker, teacher, caplog):
    teacher.max_model_len = 64
    worker = await start_worker(rewards={}, teachers=section(teacher))
    assert "set model.max_context = 63" in caplog.text
    group = await worker.roll_out("many words " * 40, teacher="big")
    assert group.status == "failed" and "teacher big: HTTP 400: This model's maximum context" in group.reason


@only_here
async def test_groups_wait_out_an_outage_and_the_tokenizer_is_checked_after_it(start_worker, teacher):
    await teacher.stop()
    worker = await start_worker(teachers=section(teacher))
    for encode, status in ((tokenizer.encode, "ready"), (lambda text: [1], "failed")):
        await teacher.stop()
        before = await worker.metric("rollout_teacher_requests_total", outcome="connection")
        group_id = await worker.submit(n=1, teacher="big")

        async def has_tried(before=before):
            return await worker.metric("rollout_teacher_requests_total", outcome="connection") > before

        await until(has_tried)
        teacher.encode = encode
        await teacher.start()
        group = await worker.reaches(group_id, "ready", "failed")
        assert group.status == status
    assert "its tokenizer differs" in group.reason


@only_here
async def test_a_teacher_that_hangs_has_a_deadline(start_worker, teacher):
    worker = await start_worker(teachers=section(teacher, timeout_s=0.3))
    teacher.on_score = hang
    group = await worker.roll_out(teacher="big")
    assert group.status == "failed" and "gave up within 0.3 s" in group.reason


@only_here
async def test_time_in_which_the_worker_stood_still_is_not_the_teachers(start_worker, teacher):
    worker = await start_worker(rewards={}, teachers=section(teacher, timeout_s=1))
    teacher.on_score = lambda ids: time.sleep(1.1)  # the worker shares this event loop
    assert_taught(to_samples(await worker.roll_out(n=1, teacher="big")))


@only_here
async def test_a_slow_teacher_holds_generation_back_and_is_named(start_worker, start_server, server, teacher):
    collector, gate = await start_server("accept", Collector), asyncio.Event()
    worker = await start_worker(
        teachers=section(teacher, max_concurrency=2),
        scoring={"max_queued_groups": 1},
        tracing={"endpoint": collector.url},
    )

    async def wait(ids):
        await gate.wait()

    async def verdict():
        found = (await worker.client.stats())["time_use"]["bottleneck"]
        return found if found["kind"] == "teacher" else None

    teacher.on_score = wait
    first = asyncio.create_task(worker.roll_out(n=4, teacher="big"))
    await until(lambda: teacher.open_requests == 2)
    second = await worker.submit(teacher="big")
    assert (await until(verdict))["name"] == "big"
    assert ((await worker.client.group(second)).status, len(server.asks)) == ("queued", 4)
    gate.set()

    spans = await collector.trace((await first).trace_id)
    assert teacher.peak_open_requests == 2
    assert named(spans, "teacher big")[0].attributes["rollout.teacher.kl"] == SHIFT
    assert_is_tree(spans)
    assert (await worker.client.stats())["time_use"]["seconds"]["teacher"] > 0


def _with_two_ids_swapped(text):
    return [{1: 2, 2: 1}.get(token, token) for token in tokenizer.encode(text)]


@only_here
@pytest.mark.parametrize(
    ("encode", "words"), [(_with_two_ids_swapped, "its tokenizer differs"), (None, "it has no /tokenize")]
)
async def test_start_up_and_doctor_refuse_an_unproven_tokenizer(
    encode, words, server, teacher, tmp_path, capsys
):
    teacher.encode = encode
    path = write_config(tmp_path, [server], teachers=section(teacher))
    with pytest.raises(SetupError, match=f"teachers.big: {words}"):
        async with worker_here(path):
            pass
    assert not await examine(load_config(path, {}), reward_runs=0)
    assert f"FAIL teachers.big: {words}" in capsys.readouterr().out
    assert teacher.scored == []

    async with worker_here(
        write_config(tmp_path, [server], teachers=section(teacher, check_tokenizer=False))
    ):
        assert len(teacher.scored) == 1


@pytest.mark.parametrize(
    "sections",
    [
        {"backends": [{"kind": "responses", "url": "http://127.0.0.1:1", "eval_only": True}]},
        {"push": {"kind": "atropos", "url": "http://127.0.0.1:1"}},
    ],
)
def test_a_teacher_is_refused_where_its_logprobs_cannot_be_had(sections, tmp_path):
    path = write_config(tmp_path, teachers={"big": {"url": "http://127.0.0.1:1", "model": "big"}}, **sections)
    with pytest.raises(SetupError, match="teachers: "):
        load_config(path, {})
