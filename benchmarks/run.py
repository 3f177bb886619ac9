"""Runs the benchmarks, or the parts named, and prints the performance page's tables with their targets."""

import argparse
import os
import platform
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from benchmarks.comparison import release, tokenizers, tokens, turns
from benchmarks.drivers import WORK, drive
from benchmarks.tables import TARGETS, row, target
from benchmarks.workloads import GROUP_SIZE, WORKLOADS

AGENTS = {
    "Chat Completions": ["--dialect=chat"],
    "Responses": ["--dialect=responses"],
    "Messages": ["--dialect=messages"],
    "Chat Completions, external agent": ["--dialect=chat", "--external"],
}


def stall(_: argparse.Namespace) -> list[str]:
    """The event loop's worst delay, and what long polls and tracing cost. Each is run once."""
    delay = drive("v1", "loop_delay", "W4")
    return [
        *TARGETS,
        target("The event loop's worst delay with reasoning groups, ms", delay["worst_delay_ms"], most=100),
        target(
            "A group's CPU with 200 long polls ÷ with one", drive("v1", "long_polls", "W1")["ratio"], most=1.2
        ),
        target("CPU with tracing on ÷ off", drive("v1", "tracing", "W2")["ratio"], most=1.15),
    ]


def rewrite(args: argparse.Namespace) -> list[str]:
    """How a rollout's cost grows under a template that drops earlier reasoning."""
    lines = [*TARGETS]
    for name, options in {"Our own loop": [], "An agent": ["--agent"]}.items():
        result = drive("v1", "rewrite", f"--repeats={args.runs}", *options)
        lines += [
            target(f"{name}: CPU at 160 turns ÷ at 40", result["cpu_ratio"], most=6),
            target(f"{name}: stored bytes at 160 turns ÷ at 40", result["stored_ratio"], most=6),
        ]
    return lines


def crowd(_: argparse.Namespace) -> list[str]:
    """8,192 rollouts in flight on a slow server. It is run once, and takes about 7 minutes."""
    # The cost at 64 in flight is taken on both sides of the long run, because a machine's speed drifts.
    before = drive("v1", "ours", "W2")
    many = drive("v1", "crowd", "W2", "--inflight=8192", "--latency=pareto", "--median-s=15")
    ms_at_64 = fmean(result["cpu_ms_per_turn"] for result in (before, drive("v1", "ours", "W2")))
    paced = drive("v1", "ours", "W2", "--rollouts=512", "--latency=pareto", f"--median-s={15 * 64 / 8192}")
    costs = f"{many['cpu_ms_per_turn']:.2f}, {ms_at_64:.2f}, {paced['cpu_ms_per_turn']:.2f}"
    delivered = (
        f"{many['groups_finished']} in {many['wall_s']:.0f} s, at most {many['longest_gap_s']:.1f} s apart"
    )
    return [
        *TARGETS,
        target("8,192 in flight: slots busy at the server, %", 100 * many["busy_share"], least=95),
        target("Memory for each rollout in flight, kB", many["kb_per_rollout"], most=200),
        target("99th percentile of `/metrics`, ms", many["metrics_p99_ms"], most=250),
        row("Groups delivered", delivered, ""),
        row("CPU a turn ÷ that at 64", f"{many['cpu_ms_per_turn'] / ms_at_64:.3g}", ""),
        row("CPU-ms a turn: at 8,192, at 64, and at 64 with as few turns a second", costs, ""),
    ]


def store(_: argparse.Namespace) -> list[str]:
    """A lease and an ack with 50,000 groups stored. It is run once."""
    result = drive("v1", "store_size", "W1")
    few_ms, many_ms = result["ms_with_500"], result["ms_with_50000"]
    return [
        *TARGETS,
        target("Lease and ack with 50,000 stored ÷ with 500", many_ms / few_ms, most=1.5),
        row("Lease and ack with 50,000 stored, ms", f"{many_ms:.3g}", ""),
    ]


def ray(args: argparse.Namespace) -> list[str]:
    """How the CPU divides between the coordinator and two actors."""
    results = [drive("v1", "ours", "W2", "--actors=2", "--inflight=128") for _ in range(args.runs)]
    group_turns = GROUP_SIZE * WORKLOADS["W2"].turns
    total_ms = group_turns * median(result["cpu_ms_per_turn"] for result in results)
    coordinator_ms = median(result["coordinator_ms_per_group"] for result in results)
    actors_ms = median(result["actors_ms_per_group"] for result in results)
    split = f"{coordinator_ms:.3g}, {actors_ms:.3g}, {total_ms - coordinator_ms - actors_ms:.2g}"
    return [
        *TARGETS,
        target(
            "On Ray, 8 turns: the coordinator's share of all CPU, %", 100 * coordinator_ms / total_ms, most=15
        ),
        row("CPU-ms a group: coordinator, actors, Ray's services", split, ""),
    ]


def dialects(args: argparse.Namespace) -> list[str]:
    """An agent's last call on the 32-turn workload, against the mean turn of our own loop."""
    check = "W3", "--repeatable", "--rollouts=8", "--no-return-type"
    expected = drive("v1", "ours", *check)["fingerprint"]
    for name, options in AGENTS.items():
        if drive("v1", "gateway", *check, *options)["fingerprint"] != expected:
            raise RuntimeError(f"{name}: the agent's samples differ from our own loop's")
    own_ms, agents_ms = [], defaultdict(list)
    for _ in range(args.runs):
        own_ms.append(drive("v1", "ours", "W3")["cpu_ms_per_turn"])
        for name, options in AGENTS.items():
            agents_ms[name].append(drive("v1", "gateway", "W3", *options)["cpu_ms_by_turn"][-1])
    costs = ", ".join(f"{median(values):.2f}" for values in (own_ms, *agents_ms.values()))
    return [
        *TARGETS,
        *(
            target(f"Call at turn 32 ÷ our own loop's turn: {name}", median(values) / median(own_ms), most=3)
            for name, values in agents_ms.items()
        ),
        row("CPU-ms: our own loop's turn, and those four calls", costs, ""),
    ]


PARTS = {
    part.__name__: part
    for part in (tokens, turns, stall, rewrite, crowd, store, dialects, ray, tokenizers, release)
}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{os.cpu_count()} cores of {model}, Python {platform.python_version()}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help="default: all")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument(
        "--chart", type=Path, default=WORK / "cpu-per-turn.svg", help="the manual's is in docs/images/"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"no part is named {unknown[0]}; choose from {', '.join(PARTS)}")

    print(hardware(), flush=True)
    failed = []
    for name in args.parts:
        started_at = time.monotonic()
        try:
            lines = PARTS[name](args)
        except (
            subprocess.CalledProcessError,
            RuntimeError,
        ) as error:  # the other parts are still worth having
            failed.append(name)
            lines = ["", f"**Failed:** {error}"]
        print(f"\n## {name} ({time.monotonic() - started_at:.0f} s)", *lines, sep="\n", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
