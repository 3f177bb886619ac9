"""`format_1.sql` is a store that the first release left when it was killed, and `format_1.json` is what
its API said of each group. Neither is ever written again: each later release has to read them.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from rollout_worker.errors import SetupError
from tests.support.fake_server import logprob_of
from tests.support.harness import ADD

HERE = Path(__file__).parent


def make_store(folder, script):
    path = folder / "rollout-data" / "store.sqlite3"
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], item) for key, item in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


async def test_a_store_of_format_1_opens_whole(start_worker, tmp_path):
    make_store(tmp_path, (HERE / "format_1.sql").read_text())
    before = json.loads((HERE / "format_1.json").read_text())
    worker = await start_worker(tools=ADD)

    assert (await worker.client.policy()).version == 5
    for status in ("delivered", "failed", "stale", "cancelled", "leased", "ready"):
        group = (await worker.http.get(f"/v1/groups/{status}")).json()
        assert group["status"] == status
        assert holds(group, before["groups"][status])
    for status, request in before["requests"].items():
        assert (await worker.client.submit(request)).group_id == status  # not a conflict
    assert (await worker.client.ack(before["acked_lease"])).group_ids == ["delivered"]
    assert (await worker.client.ack(before["open_lease"])).group_ids == ["leased"]
    lease = await worker.client.lease(9, min_groups=3)
    assert [group.group_id for group in lease.groups] == ["ready", "running", "queued"]
    sample = lease.samples()[0]
    assert sample.model_version == 5
    assert sample.old_log_probs[-1] == logprob_of(len(sample.input_ids) - 1, int(sample.input_ids[-1]))
    await worker.client.ack(lease)
    assert await worker.metric("rollout_generated_tokens_total") == await worker.metric(
        "rollout_settled_tokens_total"
    )


async def test_a_store_of_a_newer_format_is_refused_and_left_as_it_is(start_worker, tmp_path):
    path = make_store(tmp_path, "CREATE TABLE future (x); PRAGMA user_version = 99;")
    content = path.read_bytes()
    with pytest.raises(SetupError, match=r"format version 99.*upgrade rollout-worker"):
        await start_worker()
    assert path.read_bytes() == content


async def test_a_file_that_is_no_store_is_refused(start_worker, tmp_path):
    make_store(tmp_path, "").write_text("not a database " * 100)
    with pytest.raises(SetupError, match=r"server\.data_dir.*not a database"):
        await start_worker()
