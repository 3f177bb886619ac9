"""Starts a worker on the local model, sends it a few groups over HTTP, and shows what came back."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollout_schemas import RolloutCompletion, RolloutGroup
from rollout_worker.client import Client

QUESTIONS = {"What is 2 + 3?": "5", "What is 9 - 4?": "5", "What is 6 times 2?": "12", "What is 7 + 8?": "15"}
SHOWN_METRICS = (
    "rollout_generated_tokens_total",
    "rollout_generation_tokens_per_second",
    "rollout_duration_seconds_count",
)


@contextlib.contextmanager
def worker() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [
        sys.executable,
        "-m",
        "rollout_worker",
        "serve",
        "--config",
        Path(__file__).with_name("worker.toml"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"ROLLOUT_SERVER__PORT": str(port), "ROLLOUT_SERVER__DATA_DIR": folder}
        with (
            subprocess.Popen(command, env=os.environ | settings) as process,
            httpx.Client(base_url=url, trust_env=False) as http,
        ):
            try:
                while not is_ready(http):
                    if process.poll() is not None:
                        sys.exit("The worker did not start.")
                    time.sleep(0.2)
                yield url
            finally:
                process.terminate()


def is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/readyz").is_success
    except httpx.TransportError:
        return False


def groups_table(groups: list[RolloutGroup]) -> Table:
    table = Table("Prompt", "Rewards", "tok/s", "Wait ms", "Scoring ms", title="Groups")
    for group in groups:
        figures = (
            group.metrics[name] for name in ("generation_tok_per_s", "wait_scoring_ms", "scoring_time_ms")
        )
        rewards = " ".join(
            "null" if item.reward is None else f"{item.reward:5.2f}" for item in group.completions
        )
        table.add_row(group.prompt[0]["content"], rewards, *(f"{figure:.1f}" for figure in figures))
    return table


def rollout_table(group: RolloutGroup, completion: RolloutCompletion) -> Table:
    title = f"One rollout: reward {completion.reward:.2f}, advantage {completion.advantage:+.2f}"
    table = Table("Role", "Text", "Tokens", "Mean logprob", "Seconds", title=title, show_lines=True)
    table.add_row("user", group.prompt[0]["content"], str(len(completion.turns[0].prompt_ids)))
    for turn in completion.turns:
        said, *replies = turn.messages
        figures = (
            len(turn.generation_ids),
            f"{turn.generation_logprobs.mean():.2f}",
            f"{turn.generation_duration_s:.2f}",
        )
        table.add_row("assistant", Text(said["content"]), *map(str, figures))
        for reply in replies:
            table.add_row(reply["role"], Text(reply["content"]), str(len(turn.tool_response_ids)))
    return table


def main() -> None:
    with worker() as url, Client(url) as client:
        client.submit_many(
            {
                "prompt": prompt,
                "data": {"answer": answer},
                "environment": "second_chance",
                "sampling": {"seed": 0},
            }
            for prompt, answer in QUESTIONS.items()
        )
        lease = client.lease(len(QUESTIONS), min_groups=len(QUESTIONS), wait_s=170)
        client.ack(lease)
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    if not lease.groups:
        sys.exit("No group was ready in time.")

    console = Console()
    console.print(groups_table(lease.groups))
    scored = [
        (group, item) for group in lease.groups for item in group.completions if item.reward is not None
    ]
    console.print(rollout_table(*max(scored, key=lambda pair: (len(pair[1].turns), pair[1].reward))))
    print(f"{len(lease.samples())} training samples. From /metrics:")
    print(*(f"  {line}" for line in metrics if line.startswith(SHOWN_METRICS)), sep="\n")


if __name__ == "__main__":
    main()
