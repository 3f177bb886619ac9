"""Whose fault a failed call is: the server's, if it could not serve the policy, and else the group's."""

import asyncio

import pytest
from aiohttp import web

from rollout_schemas import to_samples
from tests.backends.scripts import Gate, failing, outcomes, unready_reason
from tests.support.fake_server import FakeServer, hang, http_error
from tests.support.harness import assert_exact, until, worker_here, write_config

NO_RETRIES = {"max_retries": 0}
patches_timings = pytest.mark.local_executor("it shortens the timings of this process")


class FreezableServer(FakeServer):
    """It accepts connections, and never answers on the paths in `frozen`."""

    frozen = ()
    label_probes = 0

    async def _health(self, request):
        return await (hang() if "/health" in self.frozen else super()._health(request))

    async def _weight_info(self, request):
        self.label_probes += 1
        return await (hang() if "/weight_info" in self.frozen else super()._weight_info(request))


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr("rollout_worker.backends.server._SILENCE_S", 0.05)
    monkeypatch.setattr("rollout_worker.backends.transport._PROBE_TIMEOUT_S", 0.5)


async def samples_of(worker, group_ids):
    groups = [await worker.reaches(group_id, "ready", "failed", "stale") for group_id in group_ids]
    assert {(group.status, group.reason) for group in groups} == {("ready", None)}
    return [sample for group in groups for sample in to_samples(group)]


@pytest.mark.local_executor("it reads the log of this process")
async def test_groups_wait_for_a_server_that_lost_the_announced_adapter(start_worker, server, caplog):
    server.models = ["fake", "lora-7"]
    worker = await start_worker(rollout=NO_RETRIES)
    await worker.client.set_policy(7, model="lora-7")
    group_ids = [(await worker.reaches(await worker.submit(), "ready")).group_id]
    server.models = ["fake"]
    group_ids += [item.group_id for item in await worker.client.submit_many([{"prompt": "a", "n": 2}] * 20)]

    reason = await until(lambda: unready_reason(worker))
    assert "refuses the model 'lora-7'" in reason and "load that adapter" in reason
    assert "refuses the model 'lora-7'" in caplog.text
    server.models = ["fake", "lora-7"]
    assert_exact(await samples_of(worker, group_ids), server)


async def test_announcing_an_adapter_that_is_there_ends_the_outage(start_worker, server):
    server.models = ["fake", "lora-8"]
    worker = await start_worker(rollout=NO_RETRIES)
    await worker.client.set_policy(7, model="lora-7")
    group_id = await worker.submit()
    await until(lambda: unready_reason(worker))
    await worker.client.set_policy(8, model="lora-8")

    assert {sample.model_version for sample in await samples_of(worker, [group_id])} == {8}


async def test_a_server_with_another_model_is_down_from_the_start(start_worker, server):
    server.models = ["other"]
    worker = await start_worker()

    assert "it serves other; set model.name" in await until(lambda: unready_reason(worker))


async def test_a_server_that_takes_a_name_which_it_does_not_list_is_up(start_worker, server):
    worker = await start_worker(model={"name": "an-alias"})

    assert (await worker.roll_out()).status == "delivered"


async def test_only_the_server_that_lacks_the_adapter_is_left_out(start_worker, start_server):
    good, bad = await start_server(), await start_server()
    good.models, bad.models = ["fake", "lora-1"], ["fake"]
    worker = await start_worker([good, bad], rollout=NO_RETRIES)
    await worker.client.set_policy(1, model="lora-1")

    assert_exact(await samples_of(worker, [await worker.submit() for _ in range(4)]), good)
    assert await unready_reason(worker) is None


@pytest.mark.parametrize("fault", ["stopped", "unhealthy"])
async def test_a_running_group_outlasts_an_outage_longer_than_every_timeout(start_worker, server, fault):
    server.script = gate = Gate(failing(500))
    worker = await start_worker(rollout=NO_RETRIES | {"request_timeout_s": 2, "deadline_s": 2})
    group_id = await worker.submit()
    await until(lambda: server.open_requests == 2)
    server.is_healthy = False
    if fault == "stopped":
        await server.stop()
    gate.open()
    assert server.label in await until(lambda: unready_reason(worker))
    await asyncio.sleep(2.2)

    assert (await worker.client.group(group_id)).status == "running"
    server.script, server.is_healthy = "hello", True
    if fault == "stopped":
        await server.start()
    assert_exact(await samples_of(worker, [group_id]), server)


async def test_a_running_group_outlasts_a_pause_longer_than_its_deadline(start_worker, server):
    server.script = gate = Gate(failing(503))
    worker = await start_worker(rollout={"deadline_s": 2})
    group_id = await worker.submit()
    await until(lambda: server.open_requests == 2)
    await worker.client.pause()
    gate.open()
    await asyncio.sleep(2.2)

    assert (await worker.client.group(group_id)).status == "running"
    server.script = "hello"
    await worker.client.resume()
    assert_exact(await samples_of(worker, [group_id]), server)


@patches_timings
async def test_calls_leave_a_server_that_answers_nothing(start_worker, start_server, quick_probes):
    server = await start_server(hang, kind=FreezableServer)
    worker = await start_worker([server], rollout=NO_RETRIES)
    group_id = await worker.submit()
    await until(lambda: server.open_requests == 2)
    server.frozen = ["/health"]
    await until(lambda: server.dropped_requests == 2)

    assert "no answer within" in await unready_reason(worker)
    server.script, server.frozen = "hello", ()
    assert_exact(await samples_of(worker, [group_id]), server)


@patches_timings
async def test_a_server_that_dies_while_idle_is_noticed(start_worker, server, quick_probes):
    worker = await start_worker()
    await server.stop()

    assert server.label in await until(lambda: unready_reason(worker))


@patches_timings
async def test_a_server_that_is_loading_weights_keeps_its_calls(start_worker, start_server, quick_probes):
    server = await start_server(gate := Gate(), kind=FreezableServer)
    server.weights, server.frozen = "1", ["/weight_info"]
    worker = await start_worker([server])
    await worker.client.set_policy(1)
    group_id = await worker.submit()
    await until(lambda: server.open_requests == 2 and server.label_probes >= 4)
    gate.open()

    assert_exact(await samples_of(worker, [group_id]), server)
    assert server.dropped_requests == 0


@pytest.mark.parametrize(
    "error", [(500, "planted"), (404, "planted"), (404, "The model `fake` does not exist.")], ids=str
)
async def test_calls_that_keep_failing_on_a_healthy_server_are_the_groups_own(start_worker, server, error):
    server.models = ["fake"]
    server.script = lambda ask: http_error(*error) if "doomed" in ask.text else "hello"
    worker = await start_worker(rollout={"max_retries": 1})
    doomed = [await worker.submit("doomed") for _ in range(4)]

    for group_id in doomed:
        assert error[1] in (await worker.reaches(group_id, "failed")).reason
    assert await unready_reason(worker) is None
    assert (await worker.roll_out()).status == "delivered"


async def test_tokens_from_base_weights_are_counted_and_never_trained_on(start_worker, server):
    server.weights = "500"
    worker = await start_worker(rollout=NO_RETRIES)
    await worker.client.set_policy(500)
    await worker.roll_out()
    server.script = gate = Gate("base")
    group_id = await worker.submit()
    await until(lambda: server.open_requests == 2)
    server.weights = "default"
    gate.open()
    await until(lambda: len(server.served) == 4)

    assert "load the weights of version 500" in await until(lambda: unready_reason(worker))
    server.script, server.weights = "trained", "500"
    group = await worker.reaches(group_id, "ready")
    assert [item.turns[0].generation_ids.tolist() for item in group.completions] == [server.served[-1][1]] * 2
    assert await outcomes(worker) == {"ok": 4, "protocol": 2}
    await worker.client.ack(await worker.client.lease())
    for name in ("rollout_generated_tokens_total", "rollout_settled_tokens_total"):
        assert await worker.metric(name) == server.served_tokens


async def test_base_weights_are_noticed_when_the_worker_restarts_too(tmp_path, server):
    server.weights = "500"
    path = write_config(tmp_path, [server])
    async with worker_here(path) as worker:
        await worker.client.set_policy(500)
        await worker.roll_out()
    server.script, server.weights = "base", "default"
    async with worker_here(path) as worker:
        group_id = await worker.submit(n=1)
        assert '"default"' in await until(lambda: unready_reason(worker))
        server.script, server.weights = "trained", "500"

        (completion,) = (await worker.reaches(group_id, "ready")).completions
        assert completion.turns[0].generation_ids.tolist() == server.served[-1][1]


async def test_a_server_whose_weights_could_only_give_stale_groups_is_down(start_worker, server):
    server.weights = "3"
    worker = await start_worker(delivery={"max_staleness": 2})
    await worker.client.set_policy(5)
    assert to_samples(await worker.roll_out())[0].model_version == 3
    await worker.client.set_policy(6)

    assert 'labelled "3"' in await until(lambda: unready_reason(worker))
    group_id = await worker.submit()
    server.weights = "6"
    assert {sample.model_version for sample in await samples_of(worker, [group_id])} == {6}


async def test_a_trainer_that_never_labels_the_weights_is_served(worker, server):
    server.weights = "default"
    await worker.client.set_policy(500)

    assert to_samples(await worker.roll_out())[0].model_version == 500


async def test_a_new_run_at_version_0_need_not_label_the_weights(worker, server):
    for version, label in ((500, "500"), (0, "default"), (1, "default")):
        server.weights = label
        await worker.client.set_policy(version)

        assert to_samples(await worker.roll_out())[0].model_version == version


async def test_the_context_limit_is_that_of_the_policys_model(start_worker, start_server):
    class TwoModels(FakeServer):
        async def _models(self, _):
            cards = [{"id": "other", "max_model_len": 900}, {"id": "fake", "max_model_len": 100}]
            return web.json_response({"data": cards})

    server = await start_server(kind=TwoModels)
    await (await start_worker([server])).roll_out(n=1)

    assert len(server.asks[0].ids) + server.asks[0].body["max_tokens"] == 100


@pytest.mark.local_executor("it lowers a limit of this process")
async def test_a_reply_without_end_is_cut_off(worker, server, monkeypatch):
    monkeypatch.setattr("rollout_worker.backends.transport._MAX_REPLY_BYTES", 2**20)

    async def endless(ask):
        reply = web.StreamResponse()
        await reply.prepare(ask.request)
        for _ in range(1024):
            await reply.write(b" " * 2**16)
        await hang()

    server.script = endless
    group = await worker.roll_out(n=1)

    assert (group.status, group.completions[0].reward) == ("failed", None)
    assert await outcomes(worker) == {"protocol": 1}
