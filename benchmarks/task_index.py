"""Measure the time and the memory that it takes to open a large task file, in each format."""

import argparse
import csv
import gzip
import json
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rollout_worker.tasks import TaskFile

FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")
LOOKUPS = 10_000


def rows(count: int, prompt_chars: int) -> Iterator[dict[str, str]]:
    """GSM8K's columns. The text is random, so that Parquet cannot keep it as a small dictionary."""
    rng = random.Random(1)
    for number in range(count):
        question, working = rng.randbytes(prompt_chars // 2).hex(), rng.randbytes(140).hex()
        yield {"question": question, "answer": f"{working}\n#### {number}"}


def write(path: Path, tasks: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(tasks)), path)
        return
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(tasks)
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(task) for number, task in enumerate(tasks))
            file.write("]")
        else:
            file.writelines(json.dumps(task) + "\n" for task in tasks)


def memory_mb(kind: str) -> float:
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(small_path: Path, path: Path) -> dict[str, float]:
    TaskFile(small_path).close()  # so that loading libraries is not counted
    before_mb, started_at, cpu_started_at = memory_mb("VmRSS"), time.perf_counter(), time.process_time()
    with TaskFile(path) as tasks:
        index_s, index_cpu_s = time.perf_counter() - started_at, time.process_time() - cpu_started_at
        positions = random.Random(1).choices(range(len(tasks)), k=LOOKUPS)
        started_at = time.perf_counter()
        for position in positions:
            assert tasks[position].request.data == {"answer": str(position)}
        return {
            "rows": len(tasks),
            "file_mb": round(path.stat().st_size / 1e6),
            "index_s": round(index_s, 1),
            "index_cpu_s": round(index_cpu_s, 1),
            "added_memory_mb": round(memory_mb("VmHWM") - before_mb, 1),
            "lookup_us": round((time.perf_counter() - started_at) / LOOKUPS * 1e6, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--prompt-chars", type=int, default=240)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    for ending in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            paths = Path(folder, f"small.{ending}"), Path(folder, f"tasks.{ending}")
            for path, count in zip(paths, (1, args.rows), strict=True):
                write(path, rows(count, args.prompt_chars))
            # A new process, whose peak memory owes nothing to the writing.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, *paths).result()
        print(json.dumps({"format": ending, **figures}), flush=True)


if __name__ == "__main__":
    main()
