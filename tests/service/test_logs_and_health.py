import json
import re

from tests.support.fake_server import http_error
from tests.support.harness import until, worker_process, write_config

FIGURES = ["reward_mean", "reward_std", "generation_tok_per_s", "scoring_time_ms", "wait_scoring_ms"]


async def log_of_two_groups(folder, server, log_format):
    server.script = lambda ask: http_error(400, "two\nlines") if "fail" in ask.text else "hello"
    async with worker_process(write_config(folder, [server], server={"log_format": log_format})) as worker:
        await worker.roll_out(group_id="good", n=3)
        await worker.roll_out("fail", group_id="bad one")
        worker.process.terminate()
        await worker.process.wait()
        return worker.log().splitlines()


async def test_each_group_gets_one_line_of_text(tmp_path, server):
    _listening, good, bad, _stopped = await log_of_two_groups(tmp_path, server, "text")

    assert "INFO    group finished group_id=good status=delivered reward_mean=1 reward_std=1 " in good
    assert re.findall(r" (\w+)=[\d.e-]+", good) == FIGURES
    assert 'WARNING group finished group_id="bad one" status=failed reward_mean=null' in bad
    assert bad.endswith('two lines"')


async def test_a_host_programs_own_log_says_why_a_group_failed(worker, server, caplog):
    server.script = lambda _: http_error(400, "no such field")
    await worker.roll_out(group_id="g")
    await until(lambda: re.search("'g' is failed .*no such field", caplog.text))


async def test_each_group_gets_one_line_of_json(tmp_path, server):
    _listening, good, bad, _stopped = map(json.loads, await log_of_two_groups(tmp_path, server, "json"))

    assert list(good) == ["time", "level", "message", "group_id", "status", *FIGURES]
    assert (good["group_id"], good["reward_mean"], good["reward_std"]) == ("good", 1, 1)
    assert (bad["level"], bad["status"], bad["reward_mean"]) == ("warning", "failed", None)


async def test_a_worker_is_healthy_but_not_ready_until_a_server_is_up(start_worker, server):
    await server.stop()
    worker = await start_worker()
    unready = await worker.http.get("/readyz")

    assert (await worker.http.get("/healthz")).json() == {"status": "ok"}
    assert unready.status_code == 503
    assert unready.json()["error"]["message"].startswith(f"no model server is up ({server.label}: Cannot")
    await server.start()

    async def is_ready():
        return (await worker.http.get("/readyz")).status_code == 200

    await until(is_ready)
