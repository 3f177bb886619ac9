import base64
import json

import pyarrow
import pyarrow.parquet
import pytest

from rollout_worker.commands.export.command import export
from rollout_worker.commands.rescore import rescore
from rollout_worker.commands.run import run_tasks
from rollout_worker.config import load_config
from rollout_worker.errors import SetupError
from rollout_worker.image_files import folder_beside, write_images
from rollout_worker.store.reading import stored_image
from rollout_worker.tasks import Layout, TaskFile
from tests.support.harness import write_config
from tests.support.pictures import BLUE, RED, VISION, asking, sha, url

SEEING = Layout(takes_images=True)


def task_of(folder, row, layout=SEEING):
    (folder / "red.png").write_bytes(RED)
    (folder / "tasks.jsonl").write_text(json.dumps(row))
    with TaskFile(folder / "tasks.jsonl", layout) as tasks:
        return tasks[0].request.model_dump(exclude_unset=True)


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "image": "red.png"},
        {"prompt": "<image>Why?", "images": [{"bytes": None, "path": "red.png"}]},
        {"prompt": "Why?", "image": {"bytes": base64.b64encode(RED).decode(), "path": "gone.png"}},
        {
            "prompt": user({"type": "image", "text": None}, {"type": "text", "text": "Why?"}),
            "images": [url(RED)],
        },
        {"prompt": asking(RED, "Why?"), "images": None},
        {
            "responses_create_params": {
                "input": user(
                    {"type": "input_image", "image_url": url(RED)}, {"type": "input_text", "text": "Why?"}
                )
            }
        },
    ],
)
def test_the_usual_layouts_give_the_same_prompt(tmp_path, row):
    assert task_of(tmp_path, row)["prompt"] == asking(RED, "Why?")


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "<image><image>", "images": ["red.png"]}, "has 2 <image> marks, and the row has 1"),
        ({"prompt": "<image>Why?", "images": []}, "has 1 <image> marks, and the row has 0"),
        ({"prompt": "<image>Why?", "image_path": "red.png"}, "has 1 <image> marks, and the row has 0"),
        ({"prompt": "a", "image": "blue.png"}, "image: there is no file"),
        ({"prompt": "a", "image": "tasks.jsonl"}, "image: the image is not a PNG"),
        ({"prompt": "a", "image": "http://127.0.0.1:9/a.png"}, "No other URL is fetched"),
        ({"prompt": "a", "figure": url(RED)}, "figure: the model would not see this image"),
    ],
)
def test_a_row_whose_image_would_be_lost_is_named(tmp_path, row, problem):
    with pytest.raises(SetupError, match=f"tasks.jsonl:1: .*{problem}"):
        task_of(tmp_path, row)


def test_an_image_column_stays_data_for_a_text_model_or_on_request(tmp_path):
    for layout in (Layout(), Layout(data_columns=["image"], takes_images=True)):
        task = task_of(tmp_path, {"prompt": "docker run <image>", "image": "python:3"}, layout)
        assert (task["prompt"], task["data"]) == ("docker run <image>", {"image": "python:3"})


def test_a_row_without_images_is_read_as_it_is(tmp_path):
    for prompt in ("Why?", [{"role": "system", "content": "Talk."}], asking(RED, "What is <image> in SVG?")):
        assert task_of(tmp_path, {"prompt": prompt, "images": []})["prompt"] == prompt


def test_a_run_that_goes_on_in_its_unfinished_file_keeps_its_images_in_one_folder(tmp_path):
    whole, partial = tmp_path / "groups.jsonl", tmp_path / "groups.jsonl.partial"
    write_images(folder_beside(whole), {sha(RED): RED})
    write_images(folder_beside(partial), {sha(BLUE): BLUE})
    assert [stored_image(partial, sha(content)) for content in (RED, BLUE)] == [RED, BLUE]


async def test_run_export_and_rescore_write_a_parquet_files_images_beside_their_own(tmp_path, server):
    tasks, out = tmp_path / "tasks.parquet", tmp_path / "groups.jsonl"
    cells = [{"bytes": content, "path": None} for content in (RED, BLUE)]
    row = {"prompt": [{"role": "user", "content": "<image> or <image>?"}], "images": cells, "n": 2}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tasks)
    with pytest.raises(SetupError, match=r"images: holds an image; set model\.images"):
        TaskFile(tasks)

    config = load_config(write_config(tmp_path, [server], **VISION), {})
    assert await run_tasks(config, [tasks], out, SEEING)
    await rescore(config, out, tmp_path / "again.jsonl")
    export(out, tmp_path / "samples.jsonl", True, ())
    for name in ("groups.jsonl.images", "again.jsonl.images", "samples.jsonl.images"):
        files = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        assert files == {f"{sha(content)}.png": content for content in (RED, BLUE)}
    first = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    assert [image["sha256"] for image in json.loads(first["images"])] == [sha(RED), sha(BLUE)]
    assert "base64" not in out.read_text()
