"""What rollout-worker measures. The checks are plain functions on arrays, for use in a trainer too."""

from rollout_metrics.agreement import krippendorff_alpha
from rollout_metrics.determinism import DeterminismReport, check_determinism
from rollout_metrics.health import (
    HealthReport,
    check_advantages,
    check_bias,
    check_collapse,
    check_explosion,
    check_rounding,
)

__all__ = [
    "DeterminismReport",
    "HealthReport",
    "check_advantages",
    "check_bias",
    "check_collapse",
    "check_determinism",
    "check_explosion",
    "check_rounding",
    "krippendorff_alpha",
]
