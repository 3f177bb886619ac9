"""Puts a group's rollouts together from the model and users' code."""

import itertools
from collections.abc import Collection

from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.route import Route
from rollout_worker.rollout.agents.rollout import AgentRollout
from rollout_worker.rollout.base import RolloutServices
from rollout_worker.rollout.loop import Rollout
from rollout_worker.rollout.model import Model
from rollout_worker.rollout.user_code import UserCode


def missing_name(spec: GroupSpec, user_code: UserCode) -> str | None:
    """A reward, environment or tool that a stored group names, and that a changed config no longer has."""
    toolbox = user_code.toolbox
    missing = [name for name in spec.rewards if name not in user_code.rewards.by_name]
    own_tools: Collection[str] = ()
    if environment := toolbox.environments.get(spec.environment or ""):
        try:
            own_tools = environment.tool_names(spec.data)
        except ValueError:  # it was accepted for another environment of that name
            return spec.environment
    elif spec.environment:
        missing.append(spec.environment)
    missing += [name for name in spec.tools if name not in toolbox.tools and name not in own_tools]
    return next(iter(missing), None)


def rollouts_of(
    spec: GroupSpec, route: Route, model: Model, user_code: UserCode, services: RolloutServices
) -> list[Rollout] | list[AgentRollout]:
    if spec.agent:
        agent = user_code.agents[spec.agent]
        return [AgentRollout(spec, route, index, agent, model, services) for index in range(spec.n)]
    toolbox = user_code.toolbox
    environment = toolbox.environments.get(spec.environment or "")
    episodes = environment.episodes(spec.data, spec.n) if environment else ()
    own = episodes[0].tools if episodes else {}
    tools = {name: toolbox.tools[name] for name in spec.tools if name in toolbox.tools and name not in own}
    dialogues = model.dialogues(spec, route, [tool.schema for tool in (tools | own).values()])
    return [
        Rollout(spec, dialogue, tools, episode, services)
        for dialogue, episode in itertools.zip_longest(dialogues, episodes)
    ]
