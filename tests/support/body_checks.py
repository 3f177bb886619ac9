"""Takes a body through parsing, validation and admission as each route does, with no server."""

import contextlib
from types import SimpleNamespace

from rollout_schemas import GroupRequest, from_json, from_msgpack, to_json, to_msgpack
from rollout_schemas.requests import (
    AckRequest,
    LeaseRequest,
    PolicyRequest,
    RunRequest,
    Sampling,
    ScoreRequest,
)
from rollout_schemas.spec import GroupSpec
from rollout_worker.api.bodies import parsed, validated
from rollout_worker.api.replies import error_reply
from rollout_worker.config.rollout import RolloutConfig
from rollout_worker.config.scoring import EnvironmentConfig, RewardConfig
from rollout_worker.errors import Refusal
from rollout_worker.nemo_gym.run_route import single_rollout_fields
from rollout_worker.service.admission import Admission
from rollout_worker.tools.catalog import Catalog, EnvironmentEntry

_CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": [2.5]}'}}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL], "reasoning_content": "so"},
    {"role": "tool", "content": "3", "tool_call_id": "c"},
]
_PARAMS = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [{"text": "so"}]},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
    ],
    "tools": [{"type": "function", "name": "add", "parameters": {"type": "object", "default": None}}],
    "tool_choice": "auto",
    "temperature": 1,
    "max_output_tokens": "9",
    "metadata": {"a": 1},
}
_TOKENS = {"input_ids": [1, 2, 3], "completion_mask": [0, 1, 0], "old_log_probs": [0, -0.5, 0]}
EXAMPLES = [
    {"prompt": _MESSAGES, "n": 2, "group_id": "g", "task_id": "t", "tools": ["add"], "rewards": ["exact"]},
    {"prompt": _MESSAGES, "environment": "gym", "max_turns": 3, "data": {"answer": 10**30}},
    {"prompt": "hi", "data": {"responses_create_params": _PARAMS}},
    [{"prompt": "hi", "sampling": {"stop": ["a"], "seed": 1, "top_p": 1, "extra": {"stop_token_ids": [1]}}}],
    {"prompt": "hi", "completions": ["a", _MESSAGES, {"messages": "b", "truncated": True}]},
    {"prompt": "hi", "completions": [{"messages": _MESSAGES, "model_version": 1, **_TOKENS}]},
    {"responses_create_params": _PARAMS, "task_id": 7, "agent_ref": {"name": "gym"}, "task_source": "gym"},
    {"max_groups": 2, "min_groups": 1, "wait_s": 0.5, "ttl_s": 60},
    {"version": 1, "model": "m", "label": "l"},
]


def new_admission():
    gym = EnvironmentConfig(builtin="nemo_gym", options={"url": "http://127.0.0.1:1"})
    config = SimpleNamespace(
        model=SimpleNamespace(raw_prompts=False, images=False, chat_template_kwargs={}),
        server_renders=True,
        sampling=Sampling(),
        rollout=RolloutConfig(),
        environments={"gym": gym},
        rewards={"exact": RewardConfig(builtin="exact_match")},
        agents={},
        teachers={},
        ensembles={},
        eval_only=True,
    )
    return Admission(config, Catalog(["add"], {"gym": EnvironmentEntry([], gives_reward=True)}))


def check_body(body, admission):
    """Gives what is admitted, which must survive both wire forms. Only a refusal may be raised."""
    specs = []
    with _refusable():
        value = parsed(body)
        for item in value if isinstance(value, list) else [value]:
            with _refusable():
                specs.append(admission.admit(validated(item, GroupRequest)).spec)
        with _refusable():
            specs.append(admission.admit_for_scoring(validated(value, ScoreRequest)).spec)
        with _refusable():
            validated(value, RunRequest)
            fields = single_rollout_fields(value) | {"environment": admission.environment_for(value)}
            specs.append(admission.admit(validated(fields, GroupRequest)).spec)
        for model in (LeaseRequest, AckRequest, PolicyRequest):
            with _refusable():
                validated(value, model)
    for spec in specs:
        assert from_msgpack(to_msgpack(spec), GroupSpec) == spec
        assert from_json(to_json(spec), GroupSpec) == spec
    return specs


@contextlib.contextmanager
def _refusable():
    try:
        yield
    except Refusal as refusal:
        assert 400 <= error_reply(refusal).status_code < 500
