"""What the coordinator and a remote executor tell each other. Orders and reports cross as msgpack."""

import msgspec

from rollout_metrics.events import Event
from rollout_schemas.records import RolloutCompletion
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.policy import PolicyState
from rollout_worker.executors.packed_turns import PackedTurns, bytes_saved_in, encode_turns
from rollout_worker.executors.protocol import Fate, GroupRun, Load
from rollout_worker.images import hashes_in
from rollout_worker.isolation.outcomes import Score
from rollout_worker.timing import CriticalPath


class Orders(msgspec.Struct):
    """A batch of orders. Batches are numbered from 1, and each is sent when the one before it has arrived."""

    number: int
    steering: tuple[PolicyState, bool] | None = None
    starts: list[tuple[GroupSpec, bool]] = []  # each with whether it is a suspect
    stops: list[tuple[str, Fate]] = []
    # Each is a pickled `Update`, as it holds parts of the config.
    to_apply: bytes | None = None
    to_prepare: bytes | None = None


class Recording(msgspec.Struct):
    """An executor's events, and its log lines as logger, level and text."""

    events: list[Event] = []
    logs: list[tuple[str, int, str]] = []


class Outcome(msgspec.Struct):
    """A group's finished run. Each completion's turns travel beside it, as `PackedTurns` takes them."""

    completions: list[RolloutCompletion]
    turns: list[tuple[int, bytes, int]]
    tool_metrics: dict[str, int | float]
    scores: dict[int, dict[str, Score]]
    generation_s: float
    scoring_wait_s: float
    scoring_s: float
    reward_s: dict[str, float]
    teacher_metrics: dict[str, float]
    met_outage: bool
    fate: Fate | None
    scoring_started_at: float | None
    path: CriticalPath
    scoring_version: str | None
    images: dict[str, bytes]  # those that the run added

    @classmethod
    def of(cls, run: GroupRun) -> "Outcome":
        bare = [msgspec.structs.replace(item, turns=[]) for item in run.completions]
        turns = [
            (len(item.turns), encode_turns(item.turns), bytes_saved_in(item.turns))
            for item in run.completions
        ]
        durations_s = run.generation_s, run.scoring_wait_s, run.scoring_s, run.reward_s
        in_prompt = hashes_in(run.spec.prompt)
        return cls(
            bare,
            turns,
            run.tool_metrics,
            run.scores,
            *durations_s,
            run.teacher_metrics,
            run.met_outage,
            run.fate,
            run.scoring_started_at,
            run.critical_path(),
            run.scoring_version,
            {sha256: content for sha256, content in run.spec.images.items() if sha256 not in in_prompt},
        )

    def fill_in(self, run: GroupRun) -> None:
        run.completions = [
            msgspec.structs.replace(item, turns=PackedTurns(*turns))
            for item, turns in zip(self.completions, self.turns, strict=True)
        ]
        run.tool_metrics, run.scores = self.tool_metrics, self.scores
        run.generation_s, run.scoring_s = self.generation_s, self.scoring_s
        run.teacher_metrics, run.met_outage = self.teacher_metrics, self.met_outage
        run.scoring_wait_s, run.reward_s = self.scoring_wait_s, self.reward_s
        run.fate, run.scoring_version = run.fate or self.fate, self.scoring_version
        run.scoring_started_at, path = self.scoring_started_at, self.path
        run.critical_path = lambda: path
        run.spec.images.update(self.images)


class Progress(msgspec.Struct):
    """How far a group has come. `outcome` is there once it has ended."""

    group_id: str
    tokens: int
    versions: set[int]
    path: CriticalPath
    outcome: Outcome | None = None


class Report(msgspec.Struct):
    """One moment of an executor, and all that happened since its last report. The tokens in both add up."""

    orders_seen: int
    free_slots: int
    load: Load
    recording: Recording
    progress: list[Progress]
    # The number of the last orders whose `to_prepare` has ended, and why that failed, if it did.
    prepared: tuple[int, str | None] = (0, None)
