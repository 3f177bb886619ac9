"""The checks that a task file passes before `run` or the feed samples a token, and under `doctor`."""

import asyncio
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from rollout_schemas.spec import GroupSpec
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.rollout.preflight import Preflight
from rollout_worker.service.admission import Admission
from rollout_worker.store.groups import Submission
from rollout_worker.tasks import Task
from rollout_worker.tasks.answers import HOW_TO_NAME_ANSWER
from rollout_worker.tasks.columns import is_empty, listed

# Checking a row costs more than reading it did. Of a larger file, these many are checked from its start,
_FIRST_ROWS = 10_000
# and these many from all over it, because a later shard may have another layout.
_SPREAD_ROWS = 1_000
# A reward takes milliseconds to read an answer. After these, only data of a new shape is put to it.
_ANSWERS_READ = 1_000
_ROWS_BETWEEN_YIELDS = 64
_IMAGE_BYTES_AT_ONCE = 2**21
_HOW_TO_FIT = (
    "Shorten or remove such rows, or raise the server's context size (and model.max_context, if set)"
)


class _Faulty(NamedTuple):
    """How many rows cannot run, and the message about the first."""

    rows: int = 0
    first: str = ""

    def with_one_more(self, message: str) -> "_Faulty":
        return _Faulty(self.rows + 1, self.first or message)


def rows_to_check(count: int) -> list[int]:
    later = range(count - 1, _FIRST_ROWS - 1, -max(1, count // _SPREAD_ROWS))
    return [*range(min(count, _FIRST_ROWS)), *reversed(later)]


def admit_task(admission: Admission, task: Task, defaults: Mapping[str, Any]) -> Submission:
    """`defaults` are for the fields that the row does not set. Raises `Refusal`, naming the file and line."""
    request = task.request
    unset = {key: value for key, value in defaults.items() if key not in request.model_fields_set}
    try:
        return admission.admit(request.model_copy(update=unset) if unset else request)
    except Refusal as refusal:
        raise Refusal(refusal.code, f"{task.place}: {refusal}", refusal.field) from None


class ImageTally:
    """The size of the images in tasks that are admitted and not yet stored."""

    def __init__(self, admitted: Iterable[Submission | Refusal] = ()) -> None:
        self._size_bytes = 0
        for item in admitted:
            self.add(item)

    def add(self, item: Submission | Refusal) -> None:
        if not isinstance(item, Refusal) and item.spec.images:
            self._size_bytes += sum(map(len, item.spec.images.values()))

    @property
    def is_full(self) -> bool:
        """Whether the tasks should be stored before another is read."""
        return self._size_bytes >= _IMAGE_BYTES_AT_ONCE


async def check_tasks(
    tasks: Iterable[Task],
    admission: Admission,
    preflight: Preflight,
    defaults: Mapping[str, Any],
    has_begun: bool = False,
) -> str | None:
    """Raises `SetupError` for the first bad row, or returns a warning about rows whose groups will fail.

    Large data sets have a few prompts that are too long, and those cost no token: they are an error only if
    no row can run. So is any row of a feed that `has_begun`, because that cannot go on with a changed file.
    """
    rewards = _RewardVerdicts(preflight)
    count, faulty = 0, _Faulty()
    for count, task in enumerate(tasks, 1):
        if not count % _ROWS_BETWEEN_YIELDS:
            await asyncio.sleep(0)  # for Ctrl-C, and the servers' probes
        try:
            spec = admit_task(admission, task, defaults).spec
        except Refusal as refusal:
            if not has_begun:
                raise SetupError(str(refusal)) from None
            faulty = faulty.with_one_more(str(refusal))
            continue
        stops = not has_begun
        if lack := await rewards.problem(spec):
            message = f"{task.place}: {lack.rstrip('.')}. {_how_to_give_data(spec, lack)}"
        elif problem := preflight.prompt_problem(spec):
            advice = "Correct the row" if spec.agent else "Correct the row, or set model.chat_template"
            advice = _HOW_TO_FIT if problem.is_too_long else advice
            message = f"{task.place}: prompt: {problem.text.rstrip('.')}. {advice}"
            stops &= not problem.is_too_long
        else:
            continue
        if stops:
            raise SetupError(message)
        faulty = faulty.with_one_more(message)
    if faulty.rows == count:
        raise SetupError(faulty.first)
    if faulty.rows:
        return f"{faulty.rows:,} of {count:,} checked tasks will fail. The first is {faulty.first}"
    return None


class _RewardVerdicts:
    """Asks the rewards about tasks' data, and remembers what they said of data that was alike."""

    def __init__(self, preflight: Preflight) -> None:
        self._preflight = preflight
        self._by_answer: dict[Hashable, str | None] = {}
        self._good_shapes: set[Hashable] = set()

    async def problem(self, spec: GroupSpec) -> str | None:
        keys = frozenset((key, type(value), is_empty(value)) for key, value in spec.data.items())
        shape = tuple(spec.rewards), spec.environment, spec.agent, keys
        answer = shape, hash(repr(spec.data.get("answer")))
        if answer in self._by_answer:
            return self._by_answer[answer]
        has_room = len(self._by_answer) < _ANSWERS_READ
        if not has_room and shape in self._good_shapes:
            return None
        problem = await self._preflight.data_problem(spec)
        if has_room:
            self._by_answer[answer] = problem
        if not problem and len(self._good_shapes) < _ANSWERS_READ:
            self._good_shapes.add(shape)
        return problem


def _how_to_give_data(spec: GroupSpec, problem: str) -> str:
    data = spec.data
    columns = f"The row's data has {listed(data)}" if data else "The row has no column but its prompt"
    if not any(word in problem for word in ("answer", "ground_truth", "gold")):
        return f"{columns}. Add the column, or give these tasks other rewards"
    if sources := _columns_with_answer(data):
        columns += f". The answer is that of {' and '.join(map(repr, sources))}"
    elif scorer := spec.environment or spec.agent:
        columns += f'. If {scorer!r} gives the only reward, set "rewards": [] for these tasks'
    return f"{columns}. {HOW_TO_NAME_ANSWER}, or correct or remove the row"


def _columns_with_answer(data: dict[str, Any]) -> list[str]:
    """The other columns, and keys in them, that hold `data.answer`."""
    values = {name: value for name, value in data.items() if name != "answer"}
    for name, table in data.items():
        if isinstance(table, dict):
            values |= {f"{name}.{key}": value for key, value in table.items()}
    answer = data.get("answer")
    return [] if is_empty(answer) else [name for name, value in values.items() if value == answer]
