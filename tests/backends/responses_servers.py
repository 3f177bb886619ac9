"""Scripted servers for the Responses API: vLLM's, NeMo Gym's and a hosted one. They render prompts."""

import json
import re
from pathlib import Path

from aiohttp import web

from tests.support import tokenizer
from tests.support.fake_server import FakeServer, http_error

WIRE = Path(__file__).with_name("wire")
# The fields of NeMo Gym 0.7.0's request model, which forbids any other.
GYM_FIELDS = {
    "background", "include", "input", "instructions", "max_output_tokens", "max_tool_calls", "metadata",
    "model", "parallel_tool_calls", "previous_response_id", "prompt", "reasoning", "service_tier", "store",
    "context_management", "conversation", "moderation", "prompt_cache_key", "prompt_cache_retention",
    "safety_identifier", "stream_options", "temperature", "text", "tool_choice", "tools", "top_logprobs",
    "top_p", "truncation", "user", "stream",
}  # fmt: skip


def captured(name):
    """What a real server answered."""
    return json.loads((WIRE / f"{name}.json").read_text())["response"]


def replay(name):
    def script(_ask):
        response = captured(name)
        body = response["body"]
        return web.Response(
            status=response["status"], text=body if isinstance(body, str) else json.dumps(body)
        )

    return script


def has_tool_result(ask):
    return any(item.get("type") == "function_call_output" for item in ask.body["input"])


def message_item(text, **part):
    content = [{"type": "output_text", "text": text, "annotations": [], **part}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}


def parsed_items(text):
    if call := re.fullmatch("<tool_call>(.*)</tool_call>", text):
        name, arguments = json.loads(call[1]).values()
        fields = {"id": "fc_1", "call_id": "call_1", "name": name, "arguments": json.dumps(arguments)}
        return [{"type": "function_call", **fields}]
    return [message_item(text)]


class VllmResponses(FakeServer):
    def routes(self):
        return [*super().routes(), web.post("/v1/responses", self.handle)]

    def render(self, body):
        text = "".join(f"<|im_start|>system\n{tool['name']}<|im_end|>\n" for tool in body.get("tools", ()))
        for item in body["input"]:
            if item.get("type") == "function_call":
                call = json.dumps({"name": item["name"], "arguments": json.loads(item["arguments"])})
                role, content = "assistant", f"<tool_call>{call}</tool_call>"
            elif item.get("type") == "function_call_output":
                role, content = "tool", item["output"]
            else:
                role, content = item.get("role"), item.get("content")
            text += f"<|im_start|>{role}\n{content}<|im_end|>\n"
        return tokenizer.encode(text + "<|im_start|>assistant\n")

    def reply(self, ask, say):
        prompt_ids = self.render(ask.body)
        ids, logprobs, finish = self.sample(prompt_ids, say, ask.body["max_output_tokens"])
        text = tokenizer.decode([token for token in ids if token != tokenizer.EOS])
        reply = {"status": "completed", "usage": {"input_tokens": len(prompt_ids), "output_tokens": len(ids)}}
        if finish == "length":
            reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return reply | self.output(text, prompt_ids, ids, logprobs) | say.choice

    def output(self, text, prompt_ids, ids, logprobs):
        return {
            "output": [message_item(text, logprobs=[{"logprob": value} for value in logprobs])],
            "input_messages": [{"tokens": prompt_ids}],
            "output_messages": [{"tokens": ids}],
        }


class GymResponses(VllmResponses):
    async def handle(self, request):
        body = await request.json()
        refusals = [
            {"type": "extra_forbidden", "loc": ["body", key], "msg": "Extra inputs are not permitted"}
            for key in body
            if key not in GYM_FIELDS
        ]
        return (
            web.json_response({"detail": refusals}, status=422) if refusals else await super().handle(request)
        )

    def output(self, text, prompt_ids, ids, logprobs):
        *others, last = parsed_items(text)
        tokens = {
            "prompt_token_ids": prompt_ids,
            "generation_token_ids": ids,
            "generation_log_probs": logprobs,
        }
        return {"output": [*others, last | tokens]}


class HostedResponses(VllmResponses):
    """It gives no ids, hides its reasoning, and cannot look up an item that it did not store."""

    async def handle(self, request):
        body = await request.json()
        if unknown := body.keys() - GYM_FIELDS:
            return http_error(400, f"Unknown parameter: '{min(unknown)}'.")
        if any("id" in item for item in body["input"]):
            return http_error(404, "Item not found. Items are not persisted when `store` is set to false.")
        return await super().handle(request)

    def output(self, text, prompt_ids, ids, logprobs):
        reasoning = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]}
        return {"output": [reasoning, *parsed_items(text)]}
