"""The example's own files, with a scripted model that knows only what its prompt says."""

import re
from pathlib import Path

import pytest

from rollout_schemas import RolloutGroup, from_json, to_samples
from tests.support import tokenizer
from tests.support.fake_server import tool_call
from tests.support.harness import assert_exact, command

EXAMPLE = Path(__file__).parents[2] / "examples" / "stockroom"


def careful_packer(ask):
    """Looks at each shelf, then packs what was ordered from what it saw."""
    order, shelves = re.search(r"Pack (.*)\. The shelves are (.*)\.", ask.text).groups()
    wanted = {item: int(count) for count, item in re.findall(r"(\d+) (\w+)", order)}
    turns = [tool_call("stock", shelf=shelf) for shelf in shelves.split(", ")]
    for shelf, seen in zip(shelves.split(", "), re.findall("<tool_response>(.*?)<", ask.text), strict=False):
        for count, item in re.findall(r"(\d+) (\w+)", seen):
            if taken := min(int(count), wanted.get(item, 0)):
                wanted[item] -= taken
                turns.append(tool_call("pack", shelf=shelf, item=item, count=taken))
    return [*turns, "It is packed."][ask.turn]


@pytest.fixture
def environ(server, tmp_path):
    return {
        "ROLLOUT_MODEL__TOKENIZER": str(tokenizer.save(tmp_path / "tokenizer")),
        "ROLLOUT_BACKENDS__0__URL": server.url,
    }


async def run(environ, tasks, out):
    config = EXAMPLE / "worker.toml"
    code, output = await command("run", tasks, "--config", config, "--out", out, environ=environ)
    assert code == 0, output
    return [from_json(line, RolloutGroup) for line in out.read_bytes().splitlines()]


async def test_every_task_can_be_solved_from_what_the_tools_say(server, environ, tmp_path):
    server.script = careful_packer
    groups = await run(environ, EXAMPLE / "tasks.jsonl", tmp_path / "out.jsonl")

    assert [[item.reward for item in group.completions] for group in groups] == [[1] * 4] * 3
    assert [len(group.completions[0].turns) for group in groups] == [4, 5, 7]
    assert_exact([sample for group in groups for sample in to_samples(group)], server)


async def test_mistakes_are_told_to_the_model_and_cost_reward(server, environ, tmp_path):
    turns = [
        tool_call("pack", shelf="A", item="bolts", count=3),
        tool_call("pack", shelf="B", item="bolts", count=-1),
        tool_call("pack", shelf="B", item="bolts", count=2),
        "Done.",
        tool_call("pack", shelf="B", item="bolts", count=2),
        "Done now.",
    ]
    server.script = lambda ask: turns[ask.turn]
    (tmp_path / "one.jsonl").write_text((EXAMPLE / "tasks.jsonl").read_text().splitlines()[0])
    (group,) = await run(environ, tmp_path / "one.jsonl", tmp_path / "out.jsonl")

    for completion in group.completions:
        heard = [message["content"] for turn in completion.turns for message in turn.messages[1:]]
        assert "shelf A has 0 of bolts" in heard[0] and "above 0" in heard[1]
        assert heard[2:] == [
            "The parcel holds 2 bolts.",
            "The parcel still lacks 1 bolts.",
            "The parcel holds 4 bolts.",
        ]
        assert (completion.reward, completion.metrics) == (3 / 4 / 2, {"complaints": 1})
