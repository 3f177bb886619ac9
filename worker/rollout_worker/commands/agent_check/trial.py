"""Runs one rollout of an agent through a real gateway and session, with a script in the model's place."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from rollout_metrics.events import AgentCalled, Event
from rollout_schemas import GroupRequest
from rollout_schemas.requests import Sampling
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.pool import ServerPool
from rollout_worker.backends.route import Route
from rollout_worker.commands.agent_check.findings import Trial, findings
from rollout_worker.commands.agent_check.script import TrialModel
from rollout_worker.commands.agent_check.wiretap import Wiretap
from rollout_worker.commands.server_checks import Finding
from rollout_worker.config import Config
from rollout_worker.errors import Refusal, SetupError, suggest
from rollout_worker.gateway.listener import Gateway
from rollout_worker.logs import RareWarnings, Redactor
from rollout_worker.rollout.agents.rollout import AgentRollout
from rollout_worker.rollout.base import RolloutServices
from rollout_worker.rollout.model import load_model
from rollout_worker.rollout.user_code import UserCode, load_user_code
from rollout_worker.service.admission import Admission
from rollout_worker.service.task_checks import admit_task
from rollout_worker.tasks import Layout, TaskFile

_MAX_TURNS = 12
_DEFAULT_REQUEST = GroupRequest(prompt="What is 2 + 3?", data={"answer": "5"})


def require_runnable(config: Config, name: str) -> None:
    if name not in config.agents:
        raise SetupError(f"--agent: {name!r} is not configured; {suggest(name, config.agents)}")
    if config.agents[name].external:
        raise SetupError(
            f"agents.{name} is external, so doctor cannot start it. To check its loop, configure the "
            "function or the command that runs one session as a second agent, and name that"
        )


async def agent_findings(config: Config, name: str, task_file: Path | None) -> AsyncIterator[Finding]:
    """Raises `SetupError`. No model server is called."""
    user_code = load_user_code(config.model_copy(update={"mcp": {}}))
    model = TrialModel(**vars(load_model(config, user_code.toolbox)))
    place, spec = _task(config, user_code, name, task_file)
    spec = msgspec.structs.replace(spec, n=1, max_turns=min(spec.max_turns, _MAX_TURNS))
    yield Finding("ok", f"agents.{name}", f"loaded; it now runs on {place}, and its tools really run")
    for finding in findings(await _play(config, user_code, model, name, spec)):
        yield finding


def _task(config: Config, user_code: UserCode, name: str, task_file: Path | None) -> tuple[str, GroupSpec]:
    """The first task of the file, or else of the config's tasks for this agent."""
    # The config's sampling has a check of its own, so admission is kept from warning of it.
    admission = Admission(config.model_copy(update={"sampling": Sampling()}), user_code.toolbox.catalog())
    source = next((source for source in config.tasks.values() if source.agent == name), None)
    try:
        if task_file:
            tasks, defaults = TaskFile([task_file], Layout(takes_images=config.model.images)), {}
        elif source:
            tasks, defaults = (
                TaskFile(source.paths, Layout.of(source, config.model.images)),
                source.row_defaults,
            )
        else:
            request = _DEFAULT_REQUEST.model_copy(update={"agent": name})
            return "a made-up task (--tasks gives one of yours)", admission.admit(request).spec
        with tasks:
            spec = admit_task(admission, tasks[0], {**defaults, "agent": name}).spec
            return tasks[0].place, msgspec.structs.replace(spec, agent=name)
    except Refusal as refusal:
        raise SetupError(str(refusal)) from None


async def _play(config: Config, user_code: UserCode, model: TrialModel, name: str, spec: GroupSpec) -> Trial:
    events: list[Event] = []
    keeps_reasoning, agent = config.gateway.reasoning == "keep", user_code.agents[name]
    services = RolloutServices(
        deadline_s=config.rollout.deadline_s,
        max_turn_output_chars=config.rollout.max_turn_output_chars,
        emit=events.append,
        redact=Redactor(config.secrets),
        warnings=RareWarnings(logging.Logger(__name__, logging.ERROR)),  # the report says it
        server_problems=lambda: "",
        unavailable_s=lambda: 0.0,
        detach=asyncio.create_task,
        keeps_reasoning=keeps_reasoning,
    )
    # A running worker may hold the configured port. An address that agents are given by name keeps it.
    settings = config.gateway if config.gateway.public_url else config.gateway.model_copy(update={"port": 0})
    async with (
        ServerPool.open(config, [], events.append) as pool,
        Gateway.open(settings, events.append) as gateway,
    ):
        wiretap = Wiretap(gateway)
        rollout = AgentRollout(spec, Route(pool, 1), 0, agent, model, services)
        async with agent.running(wiretap):
            await rollout.run()
    answered = [(item.call, item.answer) for item in wiretap.calls if item.answer]
    requests = [event for event in events if isinstance(event, AgentCalled)]
    return Trial(rollout.completion, rollout.own_score, answered, requests, spec.max_turns, keeps_reasoning)
