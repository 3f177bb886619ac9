"""The Dataset page in Chromium, on sources that change, are damaged, or hold odd values."""

import contextlib
import itertools
import json

import pytest
from playwright.async_api import expect

from rollout_schemas import to_json
from rollout_worker.commands.export.command import export
from tests.peers.browser import browsing, card, expect_in_window, open_tab, tile
from tests.viewer.conftest import finished_run  # noqa: F401
from tests.viewer.scripted_run import viewer_process
from tests.viewer.sources import SPELLINGS, copy_store

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]


@pytest.fixture
def run(finished_run):  # noqa: F811
    return finished_run


@contextlib.asynccontextmanager
async def viewing(path):
    async with viewer_process(path.name, cwd=path.parent) as viewer, browsing(viewer.url) as page:
        await expect(page.locator("nav [aria-current]")).to_be_visible()
        yield page


def replace(path, content):
    path.with_suffix(".new").write_bytes(content.encode() if isinstance(content, str) else content)
    path.with_suffix(".new").rename(path)


def lines(groups):
    return b"".join(to_json(group) + b"\n" for group in groups)


async def sees(place, text):
    found = place.get_by_text(text).first
    await expect_in_window(found)


async def expect_examples(page, count):
    await expect(tile(page, "Examples")).to_have_text(str(count))
    await expect_in_window(tile(page, "Examples"))
    await expect(page.locator(".pager")).to_contain_text(f"of {count}")


async def test_a_file_that_grows_is_replaced_and_is_removed(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text('{"prompt": "old"}\n' * 300)
    async with viewing(path) as page:
        await expect_examples(page, 300)
        await page.get_by_role("button", name="Next").click()
        await expect(page.locator(".pager")).to_contain_text("50 of 300")
        await page.evaluate("scrollTo(0, 0)")
        with path.open("a") as file:
            file.write('{"prompt": "later"}\n' * 10)
        await sees(page, "Out of date. These aggregates are of 300 rows")
        await expect_examples(page, 310)
        await expect(page.locator("main .notice")).to_have_count(0)

        replace(path, '{"prompt": "new"}\n' * 2)
        await expect_examples(page, 2)
        await sees(card(page, "Rows"), "new")
        await expect(card(page, "Rows")).not_to_contain_text("old")
        path.unlink()
        await sees(page, "This is out of date")


async def test_a_store_that_is_replaced(tmp_path, run):
    folder, groups = run
    copy_store(folder, tmp_path / "data")
    copy_store(folder, tmp_path / "other", first=3)
    async with viewing(tmp_path / "data") as page:
        await open_tab(page, "Dataset")
        await expect_examples(page, len(groups))
        (tmp_path / "data").rename(tmp_path / "old")
        await sees(page, "Out of date")
        (tmp_path / "other").rename(tmp_path / "data")
        await expect_examples(page, 3)
        await expect(page.locator("main .notice")).to_have_count(0)
        await open_tab(page, "Groups")
        await expect(page.locator("tbody tr")).to_have_count(3)
        forget_refusals(page)


async def test_a_broken_first_line_and_then_another_group_in_its_place(tmp_path, run):
    path, groups = tmp_path / "rollouts.jsonl", run[1]
    path.write_bytes(b'{"group_id": "cut sh\n' + lines(groups[4:6]))
    async with viewing(path) as page:
        await open_tab(page, "Dataset")
        await sees(page, "1 row is left out. rollouts.jsonl:1")
        await open_tab(page, "Groups")
        await sees(page, "1 row is left out. rollouts.jsonl:1")
        await expect(page.locator("tbody tr")).to_have_count(2)

        await page.evaluate("location.hash = '#/group?key=2&show=0'")
        await expect(page.locator(".completion")).to_have_count(1)
        replace(path, lines(groups[6:9]))
        await page.get_by_role("button", name="Tokens").click()
        await page.locator(".completion .notice").scroll_into_view_if_needed()
        await sees(page.locator(".completion"), "out of date")
        await expect(page.locator(".completion .token")).to_have_count(0)
        forget_refusals(page)


def forget_refusals(page):
    """Chromium logs each reply that is not a success."""
    page.complaints[:] = [text for text in page.complaints if "Failed to load resource" not in text]


async def test_values_are_as_in_the_files_and_nothing_is_left_out_without_a_mark(tmp_path, run):
    folder = tmp_path / "files"
    folder.mkdir()
    (folder / "1.csv").write_text("\n".join(["name;value", *(f"no prompt;{text}" for text in SPELLINGS[:3])]))
    (folder / "2.jsonl").write_text("\n".join(f'{{"value": {text}}}' for text in SPELLINGS[:3]))
    output = [{"type": "web_search_call", "id": "w1"}, {"role": "assistant", "content": "It is Paris."}]
    gym = {"responses_create_params": {"input": "Which city?"}, "response": {"output": output}}
    (folder / "3.jsonl").write_text(json.dumps(gym))
    (tmp_path / "one.jsonl").write_bytes(lines(run[1][:1]))
    export(tmp_path / "one.jsonl", folder / "4.jsonl", False, [])

    async with viewing(folder) as page:
        rows = card(page, "Rows")
        await expect_examples(page, 9)
        await rows.locator(".pager").scroll_into_view_if_needed()
        await sees(rows, "Some fields are shown only when a row is opened")
        for place, text in enumerate(SPELLINGS[:3] * 2):
            await expect_in_window(rows.locator("tbody tr").nth(place).get_by_text(text, exact=True))
        for place, text in enumerate(SPELLINGS[:3] * 2):
            await open_row(page, place)
            await expect_in_window(card(page, "Fields").get_by_text(text, exact=True))

        await open_row(page, 6)
        for text in ("Which city?", "unknown item: web_search_call", "It is Paris."):
            await sees(card(page, "Conversation"), text)
        await open_row(page, 7)
        await expect_in_window(page.locator(".call").get_by_text("echo", exact=True))


async def open_row(page, offset):
    await page.evaluate(f"location.hash = '#/row?offset={offset}'")
    await expect(page.locator("h1")).to_have_text(f"Row {offset + 1}")


async def test_many_bars_of_pass_at_k_stay_apart_and_those_of_fewer_tasks_are_marked(tmp_path):
    rows = [{"prompt": "often", "reward": 1}] * 112 + [{"prompt": "seldom", "reward": 1}] * 4
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    async with viewing(path) as page:
        passes = card(page, "pass@k")
        await expect(passes.locator(".bar.green")).to_have_count(3)
        await expect(passes.locator(".bar.grey")).to_have_count(5)
        await expect(passes).to_contain_text("Grey: only the tasks")
        boxes = [await label.bounding_box() for label in await passes.locator(".room b").all()]
        assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(boxes))
