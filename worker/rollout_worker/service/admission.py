"""Checks a request against the config, and fills in what it leaves out."""

import contextlib
import hashlib
import logging
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import msgspec

from rollout_schemas.codec import parse_untrusted_json
from rollout_schemas.records import Message, Purpose
from rollout_schemas.requests import ChatMessage, GroupRequest, Sampling, ScoreRequest, TextPart
from rollout_schemas.spec import GroupSpec
from rollout_worker.config.agents import AgentConfig
from rollout_worker.config.model import ModelConfig
from rollout_worker.config.rollout import RolloutConfig
from rollout_worker.config.scoring import EnsembleConfig, EnvironmentConfig, RewardConfig
from rollout_worker.config.teachers import TeacherConfig
from rollout_worker.errors import Refusal, suggest
from rollout_worker.images import IMAGES_ARE_OFF
from rollout_worker.nemo_gym.row_checks import RowChecks
from rollout_worker.rewards.loading import needs_token_ids
from rollout_worker.rollout.builtin_environments import BUILTIN_ENVIRONMENTS
from rollout_worker.service.external_completions import as_record, check_turn_count
from rollout_worker.service.prompt_checks import PromptChecks
from rollout_worker.service.prompt_images import take_images
from rollout_worker.service.trace_context import TraceContext
from rollout_worker.store.groups import Submission
from rollout_worker.tools.catalog import Catalog
from rollout_worker.tools.protocol import BuiltinEnvironment

logger = logging.getLogger(__name__)

_ONLY_TEXT_IS_SCORED = "only text can be scored when it was generated elsewhere"


class AdmissionConfig(Protocol):
    """The sections of the config that `Admission` reads."""

    @property
    def model(self) -> ModelConfig: ...
    @property
    def server_renders(self) -> bool: ...
    @property
    def sampling(self) -> Sampling: ...
    @property
    def rollout(self) -> RolloutConfig: ...
    @property
    def environments(self) -> Mapping[str, EnvironmentConfig]: ...
    @property
    def agents(self) -> Mapping[str, AgentConfig]: ...
    @property
    def teachers(self) -> Mapping[str, TeacherConfig]: ...
    @property
    def rewards(self) -> Mapping[str, RewardConfig]: ...
    @property
    def ensembles(self) -> Mapping[str, EnsembleConfig]: ...
    @property
    def eval_only(self) -> bool: ...


class Admission:
    """Turns a request into the `GroupSpec` that is stored and run, or refuses it.

    It knows users' code only by the names in the catalog, because that code may be loaded on other machines.
    `group_span` makes a group's span from its caller's. Without it, the caller's is passed on as it came.
    """

    def __init__(
        self,
        config: AdmissionConfig,
        catalog: Catalog,
        group_span: Callable[[TraceContext | None], TraceContext] | None = None,
    ) -> None:
        self._group_span = group_span
        self._tools, self._environments = catalog.tools, catalog.environments
        self._builtins = {
            name: BUILTIN_ENVIRONMENTS[item.builtin]
            for name, item in config.environments.items()
            if item.builtin
        }
        self._prompt_checks = PromptChecks(config.model.raw_prompts, config.server_renders)
        self._gym_row_checks = RowChecks(config.model.chat_template_kwargs)
        self._has_warned = config.eval_only
        self.reconfigure(config)

    def reconfigure(self, config: AdmissionConfig) -> None:
        self._config, self._sampling, self._eval_only = config, config.sampling.model_dump(), config.eval_only
        self._all_rewards = self._members([*config.rewards, *config.ensembles])

    @property
    def takes_images(self) -> bool:
        return self._config.model.images

    def admit(self, request: GroupRequest, caller: TraceContext | None = None) -> Submission:
        """Raises `Refusal`, naming the field."""
        config = self._config
        prompt, data = _messages(request.prompt), request.data
        self._prompt_checks.check(prompt, request.continue_final_message)
        self._gym_row_checks.check(request, config.sampling, config.rollout)
        images = take_images(request.prompt, prompt, None if self.takes_images else IMAGES_ARE_OFF)
        name, agent = request.environment, self._agent_of(request)
        if self._builtins and name is None and request.rewards is None and agent is None:
            name = self._default_environment(data)
        environment = None
        if name is not None:
            environment = self._environments[_chosen("environment", [name], self._environments)[0]]
        own_tools = environment.tools if environment else []
        if name in self._builtins:
            data, own_tools = self._builtins[name].task(prompt, data)
        tools = [] if agent else _chosen("tools", request.tools, dict.fromkeys([*self._tools, *own_tools]))
        if own_names := set(own_tools):
            tools = [tool for tool in tools if tool not in own_names] + own_tools
        scorer = agent or environment
        if request.teacher is not None:
            _chosen("teacher", [request.teacher], config.teachers)
        has_signal = (scorer and scorer.gives_reward) or (request.teacher and request.purpose == "train")
        requested_sampling = _requested_sampling(request)
        spec = GroupSpec(
            group_id=request.group_id or secrets.token_hex(16),
            task_id=request.task_id,
            prompt=prompt,
            n=request.n,
            sampling=self._sampling_of(requested_sampling, request.purpose),
            max_turns=request.max_turns or config.rollout.max_turns,
            data=data,
            tools=tools,
            rewards=self._rewards(request.rewards, is_needed=not has_signal),
            environment=name,
            eval_only=self._eval_only,
            continue_final_message=request.continue_final_message,
            agent=request.agent,
            teacher=request.teacher,
            images=images,
            purpose=request.purpose,
        )
        return Submission(self._in_trace(spec, caller), _digest(request, spec, requested_sampling))

    def environment_for(self, row: dict[str, Any]) -> str | None:
        """Which of all the environments a row in some built-in's own form is for."""
        builtin = _builtin_that_recognizes(row)
        return builtin.choose(row, list(self._environments)) if builtin else None

    def admit_for_scoring(self, request: ScoreRequest, caller: TraceContext | None = None) -> Submission:
        rewards = self._rewards(request.rewards, is_needed=True)
        check_turn_count(request.completions)
        take_images(request.prompt, [], _ONLY_TEXT_IS_SCORED)
        for index, item in enumerate(request.completions):
            take_images(item.messages, [], _ONLY_TEXT_IS_SCORED, f"completions.{index}.messages")
        lacks_ids = request.completions[0].input_ids is None
        for name in rewards:
            if lacks_ids and needs_token_ids(self._config.rewards[name]):
                raise Refusal(
                    "invalid_request", f"rewards: {name!r} counts token ids, and none are given", "rewards"
                )
        spec = GroupSpec(
            group_id=request.group_id or secrets.token_hex(16),
            task_id=request.task_id,
            prompt=_messages(request.prompt),
            n=len(request.completions),
            sampling={},
            max_turns=0,
            data=request.data,
            tools=[],
            rewards=rewards,
            environment=None,
            eval_only=lacks_ids,
            purpose=request.purpose,
            given=[as_record(item, _messages(item.messages, "assistant")) for item in request.completions],
        )
        body = request.model_dump(exclude_defaults=True, exclude={"group_id"})
        return Submission(self._in_trace(spec, caller), _hash(body))

    def _in_trace(self, spec: GroupSpec, caller: TraceContext | None) -> GroupSpec:
        """The trace is no part of the digest, so a request that is sent again stays in its first trace."""
        own = self._group_span(caller) if self._group_span else caller
        if own is None:
            return spec
        return msgspec.structs.replace(
            spec, traceparent=own.header, caller_traceparent=caller.header if caller else None
        )

    def _agent_of(self, request: GroupRequest) -> AgentConfig | None:
        if request.agent is None:
            return None
        _chosen("agent", [request.agent], self._config.agents)
        for field in ("tools", "environment", "continue_final_message"):
            if getattr(request, field):
                problem = f"{field}: an agent makes its own calls, with its own tools; leave this out"
                raise Refusal("invalid_request", problem, field)
        return self._config.agents[request.agent]

    def _default_environment(self, data: dict[str, Any]) -> str | None:
        """A task in a built-in's own form goes to an environment of that built-in."""
        builtin = _builtin_that_recognizes(data)
        names = [name for name, item in self._builtins.items() if item is builtin]
        return builtin.choose(data, names) if builtin else None

    def _rewards(self, names: list[str] | None, is_needed: bool) -> list[str]:
        config = self._config
        if names is None:
            rewards = self._all_rewards.copy()
        else:
            rewards = self._members(_chosen("rewards", names, [*config.rewards, *config.ensembles]))
        if is_needed and not rewards:
            raise Refusal(
                "invalid_request",
                "nothing would score this group: name a reward, or an environment that has get_reward"
                + (", or give the agent a grader" if config.agents else "")
                + (". A training group may name a teacher instead" if config.teachers else ""),
                "rewards",
            )
        return rewards

    def _members(self, names: list[str]) -> list[str]:
        """An ensemble's name stands for its members."""
        ensembles = self._config.ensembles
        members = (ensembles[name].members if name in ensembles else [name] for name in names)
        return list(dict.fromkeys(name for each in members for name in each if name in self._config.rewards))

    def _sampling_of(self, requested: dict[str, Any], purpose: Purpose) -> dict[str, Any]:
        sampling = (
            self._sampling | requested | {"extra": self._sampling["extra"] | requested.get("extra", {})}
        )
        is_reshaped = sampling["temperature"] != 1 or sampling["top_p"] < 1 or sampling["top_k"] > 0
        if (is_reshaped or sampling["min_p"] > 0) and purpose == "train" and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "temperature is not 1, or top_p, top_k or min_p cuts the distribution. Logprobs are "
                "recorded as the server gives them: raw (before these settings) by vLLM's default, processed "
                "(after them) with --logprobs-mode processed_logprobs. The trainer must compute the same "
                "kind; `rollout-worker doctor` tells which the server has"
            )
        return sampling


def _builtin_that_recognizes(data: dict[str, Any]) -> BuiltinEnvironment | None:
    return next((builtin for builtin in BUILTIN_ENVIRONMENTS.values() if builtin.recognizes(data)), None)


def _requested_sampling(request: GroupRequest) -> dict[str, Any]:
    sampling = request.sampling
    return {name: getattr(sampling, name) for name in sampling.model_fields_set} if sampling else {}


def _digest(request: GroupRequest, spec: GroupSpec, requested_sampling: dict[str, Any]) -> bytes:
    """Stored, so it must stay the same across releases, and does not depend on the config's defaults."""
    body: list[Any] = [spec.prompt, spec.task_id, spec.n, requested_sampling, request.max_turns, spec.data]
    body += [request.tools, request.rewards, request.environment]
    if request.continue_final_message:
        body.append("continue_final_message")
    if request.agent:
        body.append({"agent": request.agent})
    if request.teacher:
        body.append({"teacher": request.teacher})
    if spec.is_eval:
        body.append({"purpose": spec.purpose})
    return _hash(body)


def _hash(body: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(body, order="sorted")).digest()


def _chosen(field: str, names: list[str] | None, known: Collection[str]) -> list[str]:
    for name in names or ():
        if name not in known:
            raise Refusal(
                "invalid_request", f"{field}: {name!r} is not configured; {suggest(name, known)}", field
            )
    return list(known if names is None else dict.fromkeys(names))


def _messages(prompt: str | list[ChatMessage], role_of_text: str = "user") -> list[Message]:
    """In the form that chat templates expect: content as one string, arguments as an object."""
    if isinstance(prompt, str):
        return [{"role": role_of_text, "content": prompt}]
    messages = []
    for item in prompt:
        parts = item.content or ""
        content = (
            parts
            if isinstance(parts, str)
            else "".join(part.text for part in parts if isinstance(part, TextPart))
        )
        message: Message = {"role": item.role, "content": content}
        if extra := item.__pydantic_extra__:
            message |= {key: value for key, value in extra.items() if value is not None}
        if item.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in item.tool_calls]
            for call in message["tool_calls"]:
                if isinstance(arguments := call["function"]["arguments"], str):
                    with contextlib.suppress(ValueError):
                        call["function"]["arguments"] = parse_untrusted_json(arguments)
        messages.append(message)
    return messages
