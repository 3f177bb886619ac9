import subprocess
import sys


def test_optional_features_are_not_imported_until_the_config_uses_them():
    program = "import sys, rollout_worker.cli, rollout_worker.commands.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    optional = ("parts.feed", "parts.push", "parts.run_log", "plugins.mcp", "cluster", "viewer.answers")
    unwanted = {f"rollout_worker.{name}" for name in optional}
    unwanted |= {"rollout_metrics.aggregates", "huggingface_hub", "pyarrow", "ray", "rich", "torch"}
    assert "rollout_worker.app" in loaded
    assert unwanted.isdisjoint(loaded)
