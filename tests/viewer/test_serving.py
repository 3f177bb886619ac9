import asyncio
import re
from pathlib import Path

import psutil
import pytest

from rollout_worker.errors import Refusal
from rollout_worker.viewer import reader, routes
from rollout_worker.viewer.reader import Reader, Subject
from tests.support.harness import command, until, worker_here
from tests.viewer.scripted_run import viewer_process, write_run_config

KEY = "viewer-key-5d1c"
STATIC = Path(routes.__file__).with_name("static")


def reading_processes():
    def is_reader(process):
        try:
            return "rollout_worker.viewer.reader_process" in process.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_reader, psutil.Process().children()))


async def test_the_page_is_open_its_data_needs_the_key_and_reading_is_another_process(tmp_path, server):
    async with worker_here(write_run_config(tmp_path, server, tasks=3, server={"api_key": KEY})) as worker:
        page = await worker.http.get("/", headers={"Sec-Fetch-Site": "cross-site"})  # as from a link
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert "unsafe" not in page.headers["content-security-policy"]
        for path in STATIC.iterdir():
            assert (await worker.http.get(f"/viewer/static/{path.name}")).content == path.read_bytes()
        for name in ("routes.py", "..%2Froutes.py", "..%2Fdata%2Fabout", "%00"):
            assert (await worker.http.get(f"/viewer/static/{name}")).status_code == 404
        for name in ("live", "about", "overview", "groups", "group", "tokens", "rows", "row", "aggregates"):
            assert (await worker.http.get(f"/viewer/data/{name}")).status_code == 401
        assert reading_processes() == []

        worker.http.headers["Authorization"] = f"Bearer {KEY}"
        await worker.client.lease(3, min_groups=3, wait_s=30)
        await worker.client.set_policy(2)
        names = ("about", "overview", "groups", "rows?dataset=tasks.products", "groups?sort=x")
        replies = await asyncio.gather(*(worker.http.get(f"/viewer/data/{name}") for name in names))
        about, overview, groups, rows, refusal = (reply.json() for reply in replies)
        foreign = await worker.http.get("/viewer/data/groups", headers={"Origin": "https://elsewhere.test"})

        assert about["datasets"] == ["Stored groups", "tasks.products"]
        assert overview["versions_behind"] == [[2, 3]]
        assert groups["matches"] == len(rows["rows"]) == 3
        assert (refusal["error"]["code"], foreign.status_code) == ("invalid_request", 403)
        (process,) = reading_processes()
        assert process.nice() > psutil.Process().nice() or process.nice() == 19

        process.suspend()
        stuck = asyncio.create_task(worker.http.get("/viewer/data/groups"))
        assert (await worker.roll_out("What is 2 times 3?", data={"answer": 6})).status == "delivered"
        process.kill()
        assert (await stuck).status_code == 503
        assert (await worker.http.get("/viewer/data/groups")).json()["matches"] == 4
    await until(lambda: not reading_processes())


async def test_the_reading_process_ends_when_idle_and_when_it_gives_no_answer(finished_run, monkeypatch):
    idle = Reader(Subject(str(finished_run[0] / "rollout-data"), is_live=False), idle_s=0.05)
    assert b'"has_groups":true' in await idle.ask("about", {})
    await until(lambda: not reading_processes())

    monkeypatch.setattr(reader, "_ANSWER_TIMEOUT_S", 0.001)
    with pytest.raises(Refusal, match="no answer"):
        await idle.ask("about", {})
    await until(lambda: not reading_processes())


async def test_view_takes_the_tokenizer_and_the_key_from_the_config_and_stops_cleanly(finished_run):
    environ = {"ROLLOUT_SERVER__API_KEY": KEY}
    async with viewer_process("rollouts.jsonl", cwd=finished_run[0], environ=environ) as viewer:
        path = "/viewer/data/tokens?key=1"
        assert (await viewer.http.get(path)).status_code == 401
        page = (await viewer.http.get(path, headers={"Authorization": f"Bearer {KEY}"})).json()
        assert page["tokens"][0]["text"] == "<|im_start|>"
        viewer.process.terminate()
        assert await viewer.process.wait() == 0


async def test_view_with_no_config_takes_a_key_that_was_read_from_a_file(finished_run, tmp_path):
    environ = {"ROLLOUT_SERVER__API_KEY": KEY + "\n"}
    async with viewer_process(
        str(finished_run[0] / "rollouts.jsonl"), cwd=tmp_path, environ=environ
    ) as viewer:
        assert (await viewer.http.get("/viewer/data/about")).status_code == 401
        viewer.http.headers["Authorization"] = f"Bearer {KEY}"
        assert (await viewer.http.get("/viewer/data/about")).status_code == 200


async def test_view_says_what_is_wrong(tmp_path):
    absent, open_to_all = await asyncio.gather(
        command("view", "absent.jsonl", "--port", "0", cwd=tmp_path),
        command("view", ".", "--host", "0.0.0.0", cwd=tmp_path),
    )
    assert absent == (2, f"error: {tmp_path}/absent.jsonl: cannot be read: No such file or directory\n")
    assert open_to_all[0] == 2 and "ROLLOUT_SERVER__API_KEY" in open_to_all[1]


def test_the_pages_files_name_no_other_host_and_never_parse_text_as_html():
    for path in STATIC.iterdir():
        text = path.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"https?://|innerHTML|outerHTML|insertAdjacentHTML|document\.write", text), (
            path.name
        )
