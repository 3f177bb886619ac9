"""The README's examples run as they stand, but for the port."""

import asyncio
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


@pytest.fixture
async def worker(start_worker, server):
    server.script = lambda ask: str(ask.number % 6)
    return await start_worker(rewards={"correct": {"builtin": "math"}})


async def test_the_trainer_loop_trains_on_three_steps_of_samples(worker):
    code = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1].replace(
        "http://127.0.0.1:8100", worker.url
    )
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert (process.returncode, len(output.splitlines())) == (0, 3 * 2 * 8)
    assert await worker.metric("rollout_groups_total", status="delivered") == 6


async def test_the_curl_call_returns_a_scored_group(worker):
    _, url, _, body = shlex.split(re.search(r"^curl .*", README, re.MULTILINE)[0])
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` sends it
    reply = await worker.http.post(url.removeprefix("http://127.0.0.1:8100"), content=body, headers=form)
    assert [item["reward"] for item in json.loads(reply.text)["completions"]] == [0] * 4


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_name_a_heading():
    links = [
        (page.parent / (file or page.name), anchor)
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())
    ]
    assert links and [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
