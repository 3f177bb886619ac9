"""Opens the feed's task files, joins them to their saved state, and turns their rows into submissions."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rollout_worker.config.feed import CurriculumConfig, FeedConfig, TaskFileConfig
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.feed.curriculum import Curriculum, Rating
from rollout_worker.feed.order import Order, Position, Source
from rollout_worker.rollout.preflight import OpenPreflight
from rollout_worker.service.admission import Admission
from rollout_worker.service.task_checks import admit_task, check_tasks, rows_to_check
from rollout_worker.store import feed
from rollout_worker.store.checkpoints import SavedCheckpoint
from rollout_worker.store.database import Transaction
from rollout_worker.store.groups import Submission
from rollout_worker.tasks import Layout, TaskFile

logger = logging.getLogger(__name__)


def _decoded(positions: bytes | None) -> dict[str, Position]:
    return msgspec.msgpack.decode(positions, type=dict[str, Position]) if positions else {}


class FeedFiles:
    """The feed's open task files, and how far each has been read."""

    def __init__(
        self,
        tasks: Mapping[str, TaskFileConfig],
        settings: FeedConfig,
        curriculum: CurriculumConfig | None,
        spool_dir: Path,
        admission: Admission,
        preflight: OpenPreflight,
    ) -> None:
        self.tasks, self.settings, self.curriculum = tasks, settings, curriculum
        self._spool_dir, self._admission, self._preflight = spool_dir, admission, preflight
        self._defaults = {name: file.row_defaults for name, file in tasks.items()}
        self._files: dict[str, TaskFile] = {}
        # Also of files that are no longer configured, which go on from there if they come back.
        self._positions: dict[str, Position] = {}

    def open(self) -> None:
        """Raises `SetupError`."""
        for name, settings in self.tasks.items():
            self._files[name] = TaskFile(
                settings.paths, Layout.of(settings, self._admission.takes_images), self._spool_dir
            )

    async def check(self) -> None:
        """Call it after `go_on_from`. Raises `SetupError` for tasks that could not run or be graded."""
        async with self._preflight() as preflight:
            for name, file in self._files.items():
                rows = (file[index] for index in rows_to_check(len(file)))
                has_begun = self._positions[name].drawn > 0
                try:
                    warning = await check_tasks(
                        rows, self._admission, preflight, self._defaults[name], has_begun
                    )
                except SetupError as error:
                    raise SetupError(f"tasks.{name}: {error}") from None
                if warning:
                    logger.warning("tasks.%s: %s", name, warning)

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):
                file.close()

    def admit(self, name: str, index: int) -> Submission:
        """Raises `Refusal`, naming the file and line."""
        return admit_task(self._admission, self._files[name][index], self._defaults[name])

    def saved_order(self, txn: Transaction) -> tuple[Order, dict[str, Position]]:
        """The order, and the positions that it moves. Raises `SetupError` if one is in other tasks."""
        positions = _decoded(feed.positions(txn))
        sources = {name: self._source(txn, name, file, positions) for name, file in self._files.items()}
        return Order(sources, self.settings, self.curriculum), positions

    def go_on_from(self, positions: dict[str, Position]) -> None:
        self._positions = positions

    def check_checkpoint(self, saved: SavedCheckpoint) -> None:
        """Raises `Refusal` if it has a position in other tasks."""
        for name, position in _decoded(feed.positions_in(saved)).items():
            if (
                (file := self._files.get(name))
                and position.drawn
                and position.fingerprint != file.fingerprint
            ):
                raise Refusal(
                    "conflict",
                    f"tasks.{name}: the tasks in {file.name} have changed since checkpoint {saved.name!r} "
                    "was saved",
                )

    def positions(self) -> bytes:
        """As they are now, to be saved."""
        return msgspec.msgpack.encode(self._positions)

    def _source(self, txn: Transaction, name: str, file: TaskFile, positions: dict[str, Position]) -> Source:
        position = positions.get(name)
        if position is None or not position.drawn:
            position = positions[name] = Position(file.fingerprint)
        if position.fingerprint != file.fingerprint:
            raise SetupError(
                f"tasks.{name}: the tasks in {file.name} have changed since {position.drawn} were drawn. "
                f"Restore the file to go on, or give [tasks.{name}] another name to begin it anew"
            )
        curriculum = None
        if self.curriculum:
            ratings = ((row[0], Rating(*row[1:])) for row in feed.ratings(txn, name))
            curriculum = Curriculum(len(file), ratings)
        plan = feed.plan(txn, name) if position.follows_plan else None
        return Source(len(file), self.tasks[name].weight, position, plan, curriculum)
