"""A model that follows a script: it calls the agent's tools a few times, and then answers."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from rollout_metrics.events import Emit
from rollout_schemas.records import PolicySpan, TurnRecord
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.exchange import Generation
from rollout_worker.backends.route import Route
from rollout_worker.backends.turn_calls import TurnCalls
from rollout_worker.chat.begun_reply import Lead
from rollout_worker.chat.format import ChatFormat
from rollout_worker.chat.parsing import Reply, ToolCall
from rollout_worker.chat.replies.channels import ChannelParser
from rollout_worker.chat.replies.inline import InlineParser
from rollout_worker.chat.template import ToolSchema
from rollout_worker.commands.agent_check.arguments import arguments_for
from rollout_worker.rollout.model import Model
from rollout_worker.rollout.session.agent import AgentSession
from rollout_worker.rollout.session.journal import Journal
from rollout_worker.rollout.session.prompt import Prompt
from rollout_worker.rollout.session.recording import GroupContext, Turn, TurnOptions
from rollout_worker.rollout.session.tokens import TokenSession
from rollout_worker.timing import RolloutClock

# By this, a reply is known again in whatever the agent makes of it.
MARK = re.compile(r"Scripted reply \d+\.")

_TOOL_TURNS = 4
_ENDS_THE_TASK = re.compile(
    r"^(final|finish|submit|done$|complete_task|task_complete|attempt_completion)", re.I
)
_HARMFUL_WORDS = frozenset(
    {
        "buy",
        "cancel",
        "charge",
        "clear",
        "delete",
        "deploy",
        "destroy",
        "drop",
        "kill",
        "order",
        "pay",
        "post",
    }
    | {"publish", "purge", "push", "refund", "remove", "reset", "restart", "send", "shutdown", "wipe"}
)


class Script:
    """Each set of tools has its own course, so a sub-agent's calls do not use up its caller's."""

    def __init__(self, reasons: bool, talks_beside_calls: bool) -> None:
        self._reasons, self._talks_beside_calls = reasons, talks_beside_calls
        self._count = 0
        self._turns_with: Counter[frozenset[str]] = Counter()

    def reply(self, tools: list[ToolSchema]) -> Reply:
        """Its text is padded, and not all ASCII, because clients tidy such things."""
        self._count += 1
        functions = [tool["function"] for tool in tools]
        names = frozenset(function["name"] for function in functions)
        turn = self._turns_with[names]
        self._turns_with[names] += 1
        final = [function for function in functions if _ENDS_THE_TASK.search(function["name"])]
        others = [item for item in functions if item not in final and not _sounds_harmful(item["name"])]
        chosen = [others[turn % len(others)]] if others and turn < _TOOL_TURNS else final[:1]
        has_text = self._talks_beside_calls or not chosen
        return Reply(
            f"\n  Scripted reply {self._count}.  Voilà \n\n" if has_text else "",
            f"Scripted thought {self._count}." if self._reasons else None,
            [ToolCall(item["name"], arguments_for(item.get("parameters"))) for item in chosen],
        )


def _sounds_harmful(name: str) -> bool:
    return any(word.lower() in _HARMFUL_WORDS for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))


def _can_reason(chat: ChatFormat, template_kwargs: dict[str, Any]) -> bool:
    """Reasoning from a model that has none would start samples that no real rollout has."""
    is_off = any(template_kwargs.get(key) is False for key in ("enable_thinking", "thinking"))
    return not is_off and not (isinstance(chat.parser, InlineParser) and not chat.parser.reasoning_tags)


class TrialModel(Model):
    """The config's model, whose sessions take their turns from a script and not from a server."""

    def agent_session(
        self,
        spec: GroupSpec,
        route: Route,
        index: int,
        clock: RolloutClock,
        emit: Emit,
        keeps_reasoning: bool = True,
        journal: Journal | None = None,
    ) -> AgentSession:
        assert self.chat
        has_channels = isinstance(self.chat.parser, ChannelParser)  # there, talk beside a call is reasoning
        script = Script(_can_reason(self.chat, self.template_kwargs), talks_beside_calls=not has_channels)
        tokens = _ScriptedSession(self._group(spec, route, []), clock, self.chat, script)
        return AgentSession(tokens, emit, keeps_reasoning, self.why_no_tools, journal)


class _ScriptedSession(TokenSession):
    """A turn's ids only stand in for its text. The stop token is real: the next prompt hangs on it."""

    def __init__(self, group: GroupContext, clock: RolloutClock, chat: ChatFormat, script: Script) -> None:
        super().__init__(group, 0, clock, chat)
        self._script = script

    async def server_context(self) -> int | None:
        return None

    async def generate(
        self,
        prompt: Prompt,
        options: TurnOptions,
        keep: Callable[[TurnRecord], None],
        lead: Lead | None = None,
    ) -> Turn:
        reply, tokenizer = self._script.reply(options.tools), self.chat.tokenizer
        calls = "".join(json.dumps([call.name, call.arguments]) for call in reply.calls)
        bridge = self.chat.bridges.get("tool" if reply.calls else "user")
        stop_ids = [tokenizer.control_ids[bridge.closer]] if bridge else sorted(self.chat.stop_ids)[:1]
        text_ids = tokenizer.encode(tokenizer.shield(f"{reply.reasoning or ''}{reply.content}{calls}"))
        ids = np.concatenate([text_ids, np.array(stop_ids, np.int32)])
        generation = Generation(ids, np.zeros(len(ids), np.float32), "stop", len(ids))
        generation.policy_spans, generation.prompt_tokens = [PolicySpan(0, len(ids), 0)], prompt.size
        prompt.add(ids)
        prompt.has_reasoning |= bool(reply.reasoning)
        turn = self.record(reply, generation, options, TurnCalls(self.clock))
        keep(turn.record)
        return turn
