"""Keeps the worker busy from task files.

- A drawn task is a ticket until it is settled. The ticket, its group and the position after the draw are
  stored in one transaction, so a crash neither skips a task nor repeats one.
- Tickets are settled, and tasks rated, in the transaction that moves their group.
- Memory follows commits, save for draws that wait for the store. A crash forgets those with their position.
"""

import asyncio
import contextlib
import heapq
import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from rollout_metrics.instruments import WorkerMetrics
from rollout_schemas.records import FINAL_STATUSES, RolloutCompletion, Status
from rollout_schemas.spec import GroupSpec
from rollout_worker.errors import Refusal
from rollout_worker.feed.curriculum import Rating, rating_after
from rollout_worker.feed.files import FeedFiles
from rollout_worker.feed.metrics import curriculum_stats, file_stats, show_curriculum, show_feed
from rollout_worker.feed.order import Order, Position
from rollout_worker.feed.supply import Supply
from rollout_worker.logs import RareWarnings
from rollout_worker.scoring.solving import Solving
from rollout_worker.service.extension import Extension
from rollout_worker.service.intake import Intake
from rollout_worker.service.task_checks import ImageTally
from rollout_worker.store import checkpoints, feed
from rollout_worker.store.checkpoints import SavedCheckpoint
from rollout_worker.store.database import STORE_RETRY_S, Database, Effect, Transaction, Transition
from rollout_worker.store.feed import Ticket
from rollout_worker.store.groups import Submission

logger = logging.getLogger(__name__)

# For a task whose group goes stale, or fails in an outage. Either can also be the task's own doing.
_MOST_TRIES = 4
# After each failure in an outage, so that a short one cannot use the tries up.
_RETRY_AFTER_S = (5, 30, 120)
_DRAWS_AT_ONCE = 64


class _Unsaved(NamedTuple):
    """A draw that waits for the store. `positions` is None for a ticket that has had a group before."""

    ticket: Ticket
    admitted: Submission | Refusal
    positions: bytes | None = None
    plan: bytes | None = None


class _Stored(NamedTuple):
    """The feed as the store has it."""

    order: Order
    positions: dict[str, Position]
    pending: int
    due: list[Ticket]
    outcomes: dict[tuple[str, str], int]
    restores: int


class Feed(Extension):
    """The task feed. It draws tasks while the trainer is less than `max_staleness` steps behind."""

    _order: Order

    def __init__(
        self, files: FeedFiles, intake: Intake, store: Database, metrics: WorkerMetrics, solving: Solving
    ) -> None:
        self._solving = solving
        self._files, self._intake, self._store, self._metrics = files, intake, store, metrics
        self._supply = Supply(files.settings.groups_per_step)
        ahead = (intake.max_staleness + 1) * files.settings.groups_per_step
        self._max_pending = min(ahead, intake.limits.max_pending_groups)
        self._pending = self._restores = 0
        self._due: deque[Ticket] = deque()
        self._due_later: list[tuple[float, Ticket]] = []  # a heap, by when
        self._unsaved: deque[_Unsaved] = deque()
        self._outcomes: Counter[tuple[str, str]] = Counter()
        self._may_have_room = asyncio.Event()
        self._warnings = RareWarnings(logger)

    async def start(self) -> None:
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(self._files.close)
            self._files.open()
            self._go_on_from(await self._store.run(self._read))
            await self._files.check()
            unless_started.pop_all()
        self._store.observers.append(self._observe)
        show_feed(self._metrics, self._feed_stats)
        if curriculum := self._files.curriculum:
            show_curriculum(self._metrics, curriculum, lambda: self._order)
            if curriculum.strategy == "easy_first" and self._files.settings.epochs == 1:
                logger.warning("easy_first sorts by earlier epochs' rewards, and feed.epochs is 1; raise it")

    async def run(self) -> None:
        while True:
            self._may_have_room.clear()
            if self._supply.is_failing and not self.has_ended():
                await self._supply.slow_down()
            self._draw(1 if self._supply.is_failing else _DRAWS_AT_ONCE)
            try:
                unsaved = list(self._unsaved)
                saved = await self._store.run(self._save, unsaved, self._restores) if unsaved else 0
            except Refusal:
                await asyncio.sleep(STORE_RETRY_S)
                continue
            if not saved:
                with contextlib.suppress(TimeoutError):  # nothing signals room on the disk, or a due ticket
                    async with asyncio.timeout(STORE_RETRY_S if self._unsaved or self._due_later else None):
                        await self._may_have_room.wait()

    async def stop(self) -> None:
        self._files.close()

    def scored(
        self,
        spec: GroupSpec,
        completions: Sequence[RolloutCompletion],
        status: Status,
        group_metrics: dict[str, float | None],
    ) -> Effect | None:
        outcomes = self._solving.outcomes(completions)
        if not self._files.curriculum or status == "failed" or not outcomes:
            return None
        return partial(self._rate, spec.group_id, outcomes, self._files.curriculum.average_rate)

    def check_checkpoint(self, saved: SavedCheckpoint) -> None:
        self._files.check_checkpoint(saved)

    def restore_checkpoint(self, txn: Transaction, saved: SavedCheckpoint) -> None:
        txn.after_commit.append(partial(self._go_on_from, self._read(txn)))

    def has_ended(self) -> bool:
        return not (self._due or self._due_later or self._unsaved) and self._order.is_exhausted

    def stats(self) -> dict[str, Any]:
        stats = {"feed": self._feed_stats()}
        if self._files.curriculum:
            stats["curriculum"] = curriculum_stats(self._order, self._files.curriculum)
        return stats

    def _feed_stats(self) -> dict[str, Any]:
        return {
            "starved": self._supply.is_starved,
            "ended": self.has_ended(),
            "pending_groups": self._pending,
            "max_pending_groups": self._max_pending,
            "files": file_stats(self._order, self._outcomes),
        }

    def _read(self, txn: Transaction) -> _Stored:
        order, positions = self._files.saved_order(txn)
        due = [ticket for ticket in feed.due_tickets(txn) if ticket.file in self._files.tasks]
        return _Stored(
            order, positions, feed.count_pending(txn), due, feed.outcomes(txn), checkpoints.restores(txn)
        )

    def _go_on_from(self, stored: _Stored) -> None:
        self._files.go_on_from(stored.positions)
        self._order, self._pending, self._restores = stored.order, stored.pending, stored.restores
        self._due, self._outcomes = deque(stored.due), Counter(stored.outcomes)
        self._due_later.clear()
        self._unsaved.clear()
        self._supply = Supply(self._files.settings.groups_per_step)
        self._may_have_room.set()

    def _draw(self, most: int) -> None:
        while self._due_later and self._due_later[0][0] <= time.monotonic():
            self._due.append(heapq.heappop(self._due_later)[1])
        images = ImageTally(item.admitted for item in self._unsaved)
        while len(self._unsaved) < min(most, self._max_pending - self._pending) and not images.is_full:
            if self._due:
                ticket = self._due.popleft()
                self._unsaved.append(_Unsaved(ticket, self._admit(ticket)))
            elif self._order.is_exhausted:
                return
            else:
                draw = self._order.draw()
                ticket = Ticket(draw.file, draw.number, draw.task)
                self._unsaved.append(
                    _Unsaved(ticket, self._admit(ticket), self._files.positions(), draw.plan)
                )
            images.add(self._unsaved[-1].admitted)

    def _admit(self, ticket: Ticket) -> Submission | Refusal:
        try:
            return self._files.admit(ticket.file, ticket.task)
        except Refusal as refusal:
            return refusal

    def _save(self, txn: Transaction, unsaved: Sequence[_Unsaved], restores: int) -> int:
        """Store as many as there is room for, and return their number."""
        if restores != checkpoints.restores(txn):  # they were drawn before a restore
            return 0
        for saved, (ticket, admitted, positions, plan) in enumerate(unsaved):
            refusal = admitted if isinstance(admitted, Refusal) else self._accept(txn, ticket, admitted)
            if refusal and refusal.code in ("too_many_groups", "store_unavailable"):
                return saved
            if positions:
                feed.advance(txn, ticket.file, positions, plan)
            if refusal:
                feed.discard(txn, ticket)
                feed.count_outcome(txn, ticket.file, "refused")
            txn.after_commit.append(partial(self._saved, refusal))
        return len(unsaved)

    def _accept(self, txn: Transaction, ticket: Ticket, admitted: Submission) -> Refusal | None:
        spec = msgspec.structs.replace(
            admitted.spec, group_id=feed.unused_group_id(txn, ticket, self._restores)
        )
        try:
            self._intake.accept(txn, [admitted._replace(spec=spec)], is_direct=False)
        except Refusal as refusal:
            return Refusal(refusal.code, f"task {ticket.task} of tasks.{ticket.file}: {refusal}")
        feed.save(txn, ticket, spec.group_id)
        return None

    def _saved(self, refusal: Refusal | None) -> None:
        ticket = self._unsaved.popleft().ticket
        if refusal:
            self._outcomes[ticket.file, "refused"] += 1
            self._warnings.warn("refused", "a task is skipped: %s", refusal)
            self._supply.note("refused")
        else:
            self._pending += 1

    def _observe(self, txn: Transaction, transition: Transition) -> None:
        status, is_outage = transition.new, transition.cause == "outage"
        is_final, has_run = status in FINAL_STATUSES, transition.old == "running"
        if is_final:
            txn.after_commit.append(self._may_have_room.set)
        elif not (has_run and status == "ready"):
            return
        if (ticket := feed.ticket_of(txn, transition.group_id)) is None:
            return
        if has_run:
            txn.after_commit.append(partial(self._supply.note, status, is_outage))
        if not is_final:
            return
        due = None
        most_tries = _MOST_TRIES if status == "stale" or is_outage else 1
        is_excused = transition.cause in ("rollback", "config")
        tries = ticket.tries - feed.excused_tries(txn, ticket)
        if is_excused or tries < most_tries:
            due = feed.reissue(txn, ticket, is_excused)
        else:
            feed.discard(txn, ticket)
        outcome = "reissued" if due else status
        feed.count_outcome(txn, ticket.file, outcome)
        wait_s = _RETRY_AFTER_S[tries - 1] if due and is_outage else 0
        txn.after_commit.append(partial(self._group_ended, ticket.file, outcome, due, wait_s))

    def _group_ended(self, file: str, outcome: str, due: Ticket | None, wait_s: float) -> None:
        self._pending -= 1
        self._outcomes[file, outcome] += 1
        if due and file in self._files.tasks:
            heapq.heappush(self._due_later, (time.monotonic() + wait_s, due))
        if outcome == "stale":
            self._warnings.warn(
                "stale",
                f"a task of tasks.{file} went stale on try {_MOST_TRIES}, and is given up; does the "
                "trainer take feed.groups_per_step groups for each policy version? If the task is just slow, "
                "raise delivery.max_staleness",
            )

    def _rate(self, group_id: str, outcomes: Sequence[float], rate: float, txn: Transaction) -> None:
        if (ticket := feed.ticket_of(txn, group_id)) is None:
            return
        before = feed.rating(txn, ticket)
        rating = rating_after(Rating(*before) if before else None, outcomes, rate, self._solving.solved_at)
        feed.put_rating(txn, ticket, rating)
        if (source := self._order.sources.get(ticket.file)) and source.curriculum:
            txn.after_commit.append(partial(source.curriculum.update, ticket.task, rating))
