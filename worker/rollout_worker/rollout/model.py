"""Chooses how a config's model is spoken to."""

from collections.abc import Collection

from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.pool import Route
from rollout_worker.chat.bridge import ReplyRole
from rollout_worker.chat.format import ChatFormat
from rollout_worker.chat.template import ToolSchema
from rollout_worker.config import Config
from rollout_worker.errors import SetupError
from rollout_worker.rollout.dialogue import Dialogue, GroupContext, server_settings
from rollout_worker.rollout.responses_dialogue import ResponsesDialogue
from rollout_worker.rollout.token_dialogue import FirstPrompts, TokenDialogue


class Model:
    def __init__(self, config: Config, reply_roles: Collection[ReplyRole]) -> None:
        self._config = config
        self.chat: ChatFormat | None = None
        self._why_no_tools: str | None = None
        if config.eval_only:
            return
        # A server that renders the prompt does so with a template of its own.
        roles = () if config.server_renders else reply_roles
        has_gym = any(item.builtin == "nemo_gym" for item in config.environments.values())
        if has_gym and not config.server_renders and "tool" not in roles:
            # Only its tasks say whether there are tools, and many have none.
            try:
                self.chat = ChatFormat(config.model, config.model_source, [*roles, "tool"])
            except SetupError as error:
                self._why_no_tools = str(error)
        self.chat = self.chat or ChatFormat(config.model, config.model_source, roles)

    def dialogues(self, spec: GroupSpec, route: Route, tools: list[ToolSchema]) -> list[Dialogue]:
        """One for each rollout of the group."""
        if self._config.server_renders or self.chat is None:
            group = GroupContext(spec, route, tools, server_settings(spec.sampling, frozenset()))
            template_kwargs = self._config.model.chat_template_kwargs
            return [ResponsesDialogue(group, index, self.chat, template_kwargs) for index in range(spec.n)]
        group = GroupContext(spec, route, tools, server_settings(spec.sampling, self.chat.stop_ids))
        first_prompts = FirstPrompts(self.chat, group, self._why_no_tools if tools else None)
        return [TokenDialogue(group, index, self.chat, first_prompts) for index in range(spec.n)]
