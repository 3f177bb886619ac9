"""Peak memory and CPU time of `rollout-worker stats` on a large file.

python -m benchmarks.stats_memory [--mb 1000] [--kind unique|groups]

`unique` is the worst case for memory: each row has strings and keys that no other has.
`groups` is what `run` writes, mostly token ids and logprobs.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec


def unique_row(number, rng):
    return {
        "responses_create_params": {"input": [{"role": "user", "content": f"{number}: " + "why " * 40}]},
        "response": {"id": f"resp_{number:x}", "text": f"Answer {number}. " + "so " * 40},
        "_ng_task_index": number // 2,
        "reward": float(rng.random() < 0.5),
        "tags": [f"{number}-{tag}" for tag in range(3)],
        "by_id": {f"key{number}": {"score": rng.random()}},
    }


def group_row(number, rng):
    turn = {
        "messages": [{"role": "assistant", "content": f"Answer {number}. " + "so " * 500}],
        "generation_ids": rng.choices(range(150_000), k=512),
        "generation_logprobs": [-rng.expovariate(2) for _ in range(512)],
    }
    completions = [{"turns": [turn], "reward": float(rng.random() < 0.5)} for _ in range(8)]
    return {"task_id": str(number), "prompt": f"Question {number}", "completions": completions}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mb", type=float, default=1000)
    parser.add_argument("--kind", choices=("unique", "groups"), default="unique")
    options = parser.parse_args()
    make_row, rng, rows = {"unique": unique_row, "groups": group_row}[options.kind], random.Random(0), 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.jsonl"
        with path.open("wb") as file:
            while file.tell() < options.mb * 1e6:
                file.write(msgspec.json.encode(make_row(rows, rng)) + b"\n")
                rows += 1
        command = [sys.executable, "-m", "rollout_worker", "stats", path, "--json"]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["Details"]
    assert report["examples"] == rows
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{options.mb:g} MB, {rows:,} rows, {len(report['keys']):,} keys")
    print(f"peak RSS {used.ru_maxrss * 1024 / 1e6:.0f} MB, CPU {used.ru_utime + used.ru_stime:.0f} s")
    for name, key in report["keys"].items():
        if key["strings"] and key["strings"]["is_estimate"]:
            print(f"{name}: about {key['strings']['unique']:,} unique of {key['strings']['count']:,}")
    print(report["pass_at_k"])


if __name__ == "__main__":
    main()
