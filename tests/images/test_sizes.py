"""Images of the size of photos."""

import json
import os
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout_schemas import to_samples
from rollout_worker import image_spool
from rollout_worker.backends.image_body import body_with_images
from rollout_worker.errors import Refusal
from rollout_worker.evals.evals import Evals
from rollout_worker.feed.feed import Feed
from rollout_worker.http_server.body_limits import MAX_PROMPT_CHARS, BodyWeight
from rollout_worker.image_spool import ImageSpool
from rollout_worker.service import task_checks
from tests.support.fake_server import tool_call
from tests.support.harness import assert_exact, target, until
from tests.support.pictures import RED, VISION, asking, assert_shows, photo, sha, url

CAMERA = '''
from tests.support.pictures import photo

async def look(seed: int):
    """Take a picture."""
    return photo(300_000, seed)
'''


def open_spools(folder):
    return [
        link
        for link in Path("/proc/self/fd").glob("*")
        if re.match(rf"{folder}/.*deleted", os.path.realpath(link))
    ]


@pytest.mark.parametrize("seed", range(4))
async def test_a_calls_body_comes_in_small_pieces_whether_or_not_the_disk_has_room(
    seed, tmp_path, monkeypatch
):
    draw = random.Random(seed)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=draw.choice([0, 2**40, 2**40])))
    files = [photo(draw.randrange(400_000), number) for number in range(8)]
    images = ImageSpool({sha(file): file for file in files}, tmp_path if seed else tmp_path / "absent")
    shown = draw.choices(files, k=6)
    body, pieces = body_with_images({"model": "m"}, list(map(sha, shown)), images), []

    async def write(piece):
        pieces.append(piece)

    await body.write(SimpleNamespace(write=write))
    parts = [{"type": "image_url", "url": url(file)} for file in shown]
    assert json.loads(b"".join(pieces)) == {"model": "m", "content_parts": parts}
    assert sum(map(len, pieces)) == body.size
    assert max(map(len, pieces)) <= 2**16
    assert list(images.values()) == files


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it reads Linux's list of open files")
async def test_a_groups_images_are_on_disk_only_while_it_runs(start_worker, server, monkeypatch):
    monkeypatch.setattr(image_spool, "_LEAST_FREE_BYTES", 0)
    worker = await start_worker(code=CAMERA, tools={"look": target("look")}, **VISION)
    spools = []

    def script(ask):
        spools.append(len(open_spools(worker.folder)))
        return "done" if ask.turn == 2 else tool_call("look", seed=ask.turn)

    server.script = script
    files = [photo(300_000, seed) for seed in (9, 0, 1)]
    samples = to_samples(await worker.roll_out(asking(files[0]), max_turns=3))
    assert_exact(samples, server)
    assert_shows(samples[0], *files)
    assert [await worker.client.image(sha(file)) for file in files] == files
    assert set(spools) == {1}
    await until(lambda: not open_spools(worker.folder))


async def test_the_feed_and_evaluations_store_a_task_with_photos_before_they_read_the_next(
    start_worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(task_checks, "_IMAGE_BYTES_AT_ONCE", len(RED))
    at_once = []
    for owner, call, place in ((Feed, Feed._save, 2), (Evals, Evals._queue, 4)):

        def noting(*arguments, call=call, place=place):
            at_once.append(len(arguments[place]))
            return call(*arguments)

        monkeypatch.setattr(owner, call.__name__, noting)
    path = tmp_path / "photos.jsonl"
    path.write_text((json.dumps({"prompt": "What is it?", "image": url(RED)}) + "\n") * 3)
    file = {"path": path, "n": 2}
    worker = await start_worker(tasks={"t": file}, evals={"e": file | {"every_versions": 1}}, **VISION)

    async def is_evaluated():
        return (await worker.client.evals())[0].scored == 6

    assert len((await worker.client.lease(3, min_groups=3)).groups) == 3
    await until(is_evaluated)
    assert at_once == [1] * 6


@pytest.mark.parametrize(
    "part",
    [
        lambda text: {"type": "image_url", "image_url": {"url": text}},
        lambda text: {"type": "input_image", "image_url": text},
        lambda text: {"type": "image", "source": {"type": "base64", "data": text}},
    ],
)
def test_an_image_does_not_count_as_a_prompts_text(part):
    long = "A" * MAX_PROMPT_CHARS
    BodyWeight().add_requests({"prompt": [{"role": "user", "content": [part(long)]}]})
    for content in ([part(long) | {"text": long}], [part(long), {"type": "text", "text": long}]):
        with pytest.raises(Refusal, match="its texts hold over"):
            BodyWeight().add_requests({"prompt": [{"role": "user", "content": content}]})
