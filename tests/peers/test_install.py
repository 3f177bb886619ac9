"""Installs the project outside the checkout, as a user would, and runs the real SmolLM2."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user") / "venv"
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", "torch==2.13.0")
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_then_run_work_outside_the_checkout(source, venv, tmp_path):
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        url = next((tmp_path / "dist").glob("*.whl")).as_uri()
    run(
        UV,
        "pip",
        "install",
        "--python",
        venv,
        "--reinstall-package",
        "rollout-worker",
        f"rollout-worker[local] @ {url}",
    )

    run(venv / "bin/rollout-worker", "init", cwd=tmp_path)
    output = run(venv / "bin/rollout-worker", "run", "tasks.jsonl", "--config", "worker.toml", cwd=tmp_path)

    groups = [json.loads(line) for line in (tmp_path / "rollouts.jsonl").read_text().splitlines()]
    assert [group["status"] for group in groups] == ["delivered"] * 4 and "tok/s" in output
    assert any(group["metrics"]["reward_std"] > 0 for group in groups)


def test_the_quickstart_shows_groups_and_a_rollout():
    output = run(sys.executable, ROOT / "examples/quickstart/demo.py")
    assert "One rollout: reward" in output and "32 training samples" in output
