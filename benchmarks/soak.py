"""The long chaos run: `python -m benchmarks.soak`. It exits with an error if a promise is broken."""

import argparse
import asyncio
import tempfile
from pathlib import Path

from tests.support.chaos import KEEP_SETTLED_MB, Chaos


def listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.groups < max(400, 4 * options.kills):
        parser.error("--groups must be at least 400, and four times --kills")
    with tempfile.TemporaryDirectory() as folder:
        report = asyncio.run(Chaos(Path(folder), options.groups, options.kills, options.seed).run())

    *killed, calm = report.stretches
    print(f"{options.groups:,} groups in {report.duration_s:.0f} s, seed {options.seed}: every check held")
    print(f"final statuses: {listed(report.statuses)}")
    print(f"events: {listed(report.events)}")
    for name, counts in report.tokens.items():
        print(f"tokens {name} by the last process: {sum(counts.values()):,} ({listed(counts)})")
    if killed:
        peaks_mb = [max(memory_mb for _, memory_mb in points) for points in killed]
        print(f"peak memory of the killed processes: {min(peaks_mb):.1f} to {max(peaks_mb):.1f} MB")
    quarters = ", ".join(f"{memory_mb:.1f}" for memory_mb in report.calm_memory_mb())
    print(f"memory of the last process, by quarter of its {calm[-1][0] - calm[0][0]:,} groups: {quarters} MB")
    print(f"peak disk: {report.peak_disk_mb:.1f} MB, with server.keep_settled_mb = {KEEP_SETTLED_MB}")


if __name__ == "__main__":
    main()
