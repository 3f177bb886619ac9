"""Puts a group's rollouts together from the model and the users' code."""

from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.pool import Route
from rollout_worker.chat.bridge import ReplyRole
from rollout_worker.plugins.environments import Environment
from rollout_worker.plugins.registry import Plugins
from rollout_worker.rollout.loop import Rollout, RolloutServices
from rollout_worker.rollout.model import Model


def reply_roles(plugins: Plugins) -> list[ReplyRole]:
    """Who can answer the model under this config. It is known before the plugins run."""
    kinds = plugins.environments.values()
    roles: list[ReplyRole] = ["tool"] if plugins.tools or any(kind.schemas for kind in kinds) else []
    return [*roles, "user"] if any(kind.talks for kind in kinds) else roles


def missing_plugin(spec: GroupSpec, plugins: Plugins) -> str | None:
    """A stored group can name what a changed config no longer has."""
    kind = plugins.environments.get(spec.environment or "")
    missing = [name for name in spec.rewards if name not in plugins.rewards]
    missing += [spec.environment] if spec.environment and not kind else []
    missing += [
        name for name in spec.tools if name not in plugins.tools and not (kind and name in kind.schemas)
    ]
    return next(iter(missing), None)


def rollouts_of(
    spec: GroupSpec, route: Route, model: Model, plugins: Plugins, services: RolloutServices
) -> list[Rollout]:
    kind = plugins.environments.get(spec.environment or "")
    tools = {name: plugins.tools[name] for name in spec.tools if name in plugins.tools}
    schemas = [tool.schema for tool in tools.values()] + (list(kind.schemas.values()) if kind else [])
    return [
        Rollout(spec, dialogue, tools, Environment(kind) if kind else None, services)
        for dialogue in model.dialogues(spec, route, schemas)
    ]
