"""The viewer's routes."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.routing import BaseRoute

from rollout_worker.config import Config


@contextlib.asynccontextmanager
async def live_routes(config: Config, stats: Callable[[], dict[str, Any]]) -> AsyncIterator[list[BaseRoute]]:
    yield []
