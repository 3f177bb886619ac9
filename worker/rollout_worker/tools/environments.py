"""A user's class as an environment: an instance for each rollout, closed exactly once."""

import asyncio
import contextlib
import copy
import functools
import inspect
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

from rollout_schemas.records import Message, RolloutCompletion, StopReason
from rollout_worker.clock import RunningTimeout
from rollout_worker.config import EnvironmentConfig
from rollout_worker.failures import CallError, Failure, describe, encodable
from rollout_worker.images import Parts
from rollout_worker.isolation.calls import Call
from rollout_worker.isolation.loading import accepted_keywords, is_async, only_accepted
from rollout_worker.isolation.outcomes import Score, as_score, as_shown, sum_of_turns
from rollout_worker.isolation.threads import OwnThread, Threads
from rollout_worker.tools.arguments import ArgumentCheck
from rollout_worker.tools.functions import Tool, own_copy, start_tool
from rollout_worker.tools.guarded import guarded
from rollout_worker.tools.schema import tool_schema

logger = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_METRICS = 64
_MAX_METRIC_NAME = 128
_NOT_TOOLS = ("reset", "get_reward", "get_turn_reward", "get_metrics", "get_user_message", "close")


def as_metrics(metrics: Any) -> dict[str, float]:
    """What is no finite number is left out."""
    first = itertools.islice(metrics.items(), _MAX_METRICS)
    scores = {encodable(str(name))[:_MAX_METRIC_NAME]: as_score(value) for name, value in first}
    return {name: score for name, score in scores.items() if isinstance(score, float)}


class ClassEnvironment:
    """An `Environment` made from a user's class, whose public methods are its tools."""

    tasks_bring_tools = False

    def __init__(
        self,
        name: str,
        cls: Any,
        config: EnvironmentConfig,
        max_chars: int,
        make_threads: Callable[[str], Threads],
        takes_images: bool,
    ) -> None:
        if not inspect.isclass(cls) or not callable(getattr(cls, "reset", None)):
            raise TypeError("an environment must be a class with a reset method")
        inspect.signature(cls).bind(**config.options)
        self.name, self.config, self.max_chars = name, config, max_chars
        self.takes_images = takes_images
        # The spare ones are for closing instances whose own thread has hung.
        self.threads, self.spare_threads = make_threads(name), make_threads(name)
        self.build = functools.partial(cls, **config.options)
        methods = {key: method for key, method in inspect.getmembers(cls, inspect.isroutine) if key[0] != "_"}
        self.async_methods = {key for key, method in methods.items() if is_async(method)}
        self.is_all_async = self.async_methods == methods.keys()
        self.reset_keywords = accepted_keywords(methods["reset"])
        self.names_prompt = "prompt" in inspect.signature(methods["reset"]).parameters
        self.gives_final_reward = "get_reward" in methods
        self.gives_turn_rewards = "get_turn_reward" in methods
        self.gives_reward = self.gives_final_reward or self.gives_turn_rewards
        if self.gives_turn_rewards and config.normalize:
            raise TypeError("it has get_turn_reward, and a per-turn reward cannot have `normalize`")
        self.gives_metrics = "get_metrics" in methods
        self.sends_user_messages = "get_user_message" in methods
        self.closes = "close" in methods
        self.schemas = {
            key: tool_schema(key, method, is_method=inspect.isfunction(inspect.getattr_static(cls, key)))
            for key, method in methods.items()
            if key not in _NOT_TOOLS and inspect.isfunction(method)
        }
        self.checks = {
            key: ArgumentCheck(methods[key], schema)
            for key, schema in self.schemas.items()
            if config.check_arguments
        }

    async def start(self) -> None:
        """Its instances hold all its state."""

    async def close(self) -> None:
        """Each instance is closed with its rollout."""

    def tool_names(self, data: dict[str, Any]) -> Collection[str]:
        return self.schemas.keys()

    def episodes(self, data: dict[str, Any], count: int) -> list["ClassEpisode"]:
        return [ClassEpisode(self) for _ in range(count)]


class ClassEpisode:
    """An `Episode` that is one instance of the user's class. Its sync methods all run on one thread."""

    def __init__(self, environment: ClassEnvironment) -> None:
        self._environment = environment
        self._built: Call[Any] | None = None
        self._thread: OwnThread | None = None
        self._instance: Any = None
        self._last_call: Call[Any] | None = None
        self._turn_scores: list[Score] = []
        self.score_turn: Callable[[], Awaitable[None]] | None = (
            self._score_turn if environment.gives_turn_rewards else None
        )
        self.tools = {
            name: Tool(
                schema,
                functools.partial(self._call_tool, name),
                timeout_is_model_fault=environment.config.timeout_is_model_fault,
            )
            for name, schema in environment.schemas.items()
        }

    async def open(self, prompt: list[Message], data: dict[str, Any]) -> str | Parts | None:
        environment = self._environment
        self._thread = None if environment.is_all_async else OwnThread(environment.threads)
        self._built = Call(environment.build, lambda instance: instance, self._thread)
        self._instance = await self._wait_for("__init__", self._built)
        arguments = only_accepted(
            {"prompt": prompt, **data} if environment.names_prompt else data, environment.reset_keywords
        )
        return await self._call("reset", self._as_message, **copy.deepcopy(arguments))

    async def user_message(self, conversation: Callable[[], list[Message]]) -> str | Parts | None:
        if not self._environment.sends_user_messages:
            return None
        return await self._call("get_user_message", self._as_message, list(map(own_copy, conversation())))

    async def score(self, completion: RolloutCompletion, stop_reason: StopReason) -> Score:
        final = await self._reward("get_reward") if self._environment.gives_final_reward else None
        completion.metrics = await self._metrics()
        return sum_of_turns(self._turn_scores, final)

    async def _score_turn(self) -> None:
        if not (self._turn_scores and isinstance(self._turn_scores[-1], Failure)):
            self._turn_scores.append(await self._reward("get_turn_reward"))

    async def _reward(self, method: str) -> Score:
        try:
            return await self._call(method, as_score)
        except CallError as error:
            return error.failure

    async def _metrics(self) -> dict[str, float]:
        """They are only for show, so a failure here does not cost the rollout."""
        try:
            return await self._call("get_metrics", as_metrics) if self._environment.gives_metrics else {}
        except CallError as error:
            logger.warning("%s", describe(error))
            return {}

    async def close(self) -> None:
        try:
            if self._built and self._environment.closes:
                # An instance that is still being built has to be waited for: there is nothing to close yet.
                self._instance = await asyncio.shield(self._built.future)
                if not isinstance(self._instance, CallError):
                    # A call that was left behind gets its time first, so that what it opens is closed.
                    thread = self._thread if await self._is_free() else self._environment.spare_threads
                    threads = None if "close" in self._environment.async_methods else thread
                    await self._wait_for("close", Call(self._instance.close, lambda _: None, threads))
        except CallError as error:
            logger.warning("%s", describe(error))
        finally:
            if self._thread:
                self._thread.release()

    async def _call(self, method: str, convert: Callable[[Any], T], /, *args: Any, **kwargs: Any) -> T:
        threads = await self._place_for(method)
        self._last_call = call = Call(
            lambda: getattr(self._instance, method)(*args, **kwargs), convert, threads
        )
        return await self._wait_for(method, call)

    async def _wait_for(self, method: str, call: Call[T]) -> T:
        try:
            return await call.result(self._environment.config.timeout_s)
        except CallError as error:
            raise error.prefixed(f"environment {self._environment.name}: {method}") from None

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> tuple[str | Parts, bool]:
        def method(**arguments: Any) -> Any:
            return getattr(self._instance, name)(**arguments)

        threads, max_chars = await self._place_for(name), self._environment.max_chars
        tool = guarded(method, self._environment.checks.get(name), max_chars)
        self._last_call = call = start_tool(
            tool, arguments, max_chars, self._environment.takes_images, threads
        )
        return await call.result(self._environment.config.timeout_s)

    async def _place_for(self, method: str) -> OwnThread | None:
        """Two calls never overlap: a reward read from half-changed state would be trained on."""
        if not await self._is_free():
            place = f"environment {self._environment.name}: {method}"
            raise CallError(f"{place}: an earlier call has not returned", "still_running")
        return None if method in self._environment.async_methods else self._thread

    async def _is_free(self) -> bool:
        if self._last_call is None or self._last_call.future.done():
            return True
        with contextlib.suppress(TimeoutError):
            async with RunningTimeout(self._environment.config.timeout_s):
                await asyncio.wait([self._last_call.future])
        return self._last_call.future.done()

    def _as_message(self, value: Any) -> str | Parts | None:
        if value is None:
            return None
        shown, _ = as_shown(value, self._environment.max_chars, self._environment.takes_images)
        if isinstance(shown, str) and not isinstance(value, str):
            kinds = "text or None, or with model.images a list of text and images"
            raise CallError(f"returned a {type(value).__name__}; it must return {kinds}", "bad_result")
        return shown
