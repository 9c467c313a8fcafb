"""Loopback servers that speak the providers' wire formats, and the real models pointed at them."""

import json
import struct
import zlib
from dataclasses import dataclass, field

from pydantic_ai import ModelSettings
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.openai import OpenAIProvider
from werkzeug import Request, Response

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 100
THOUGHT, SIGNATURE = "The order qualifies.\n", "c2lnbmVk+/=="


@dataclass
class Server:
    """Answers with each of `errors`, then asks for each of `rounds` of (tool, arguments), then says "done"."""

    url: str = ""
    rounds: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    error_text: str = "no"

    def __call__(self, environ, start_response):
        request = Request(environ)
        body = json.loads(request.get_data())
        self.headers.append({name.lower(): value for name, value in request.headers})
        self.bodies.append(body)
        status, headers = 200, {}
        if self.errors:
            status = self.errors.pop(0)
            reply, headers = self.error(status)
            headers |= {"Retry-After": "30"} if status == 429 else {}
        else:
            turn = sum(message["role"] == "assistant" for message in body["messages"])
            calls = self.rounds[turn] if turn < len(self.rounds) else []
            reply = self.reply([(f"call_{turn}_{position}", *call) for position, call in enumerate(calls)])
            if environ["PATH_INFO"].endswith("/converse-stream"):
                return Response(b"".join(_converse_stream(reply)))(environ, start_response)
        return Response(json.dumps(reply), status, headers, content_type="application/json")(environ, start_response)


class OpenAI(Server):
    micros_per_reply = 3500

    def model(self, name="gpt-4o", **options):
        return OpenAIChatModel(name, provider=OpenAIProvider(base_url=self.url, api_key="dummy"), **options)

    def error(self, status):
        return {"error": {"message": self.error_text, "type": "error", "code": None}}, {}

    def reply(self, calls):
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id, name, arguments in calls
        ]
        message = {"role": "assistant"} | ({"tool_calls": tool_calls} if calls else {"content": "done"})
        return {
            "id": "reply",
            "object": "chat.completion",
            "created": 1,
            "model": "gpt-4o",
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
            "usage": {
                "prompt_tokens": INPUT_TOKENS,
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }


class Anthropic(Server):
    micros_per_reply = 4500
    thinking = (
        {"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURE},
        {"type": "redacted_thinking", "data": "c2VjcmV0"},
    )

    def model(self):
        return AnthropicModel(
            "claude-sonnet-4-6",
            provider=AnthropicProvider(base_url=self.url, api_key="dummy"),
            settings={"max_tokens": 4096},
        )

    def error(self, status):
        kind = {400: "invalid_request_error", 429: "rate_limit_error", 500: "api_error"}[status]
        return {"type": "error", "error": {"type": kind, "message": self.error_text}}, {}

    def reply(self, calls):
        uses = [{"type": "tool_use", "id": id, "name": name, "input": arguments} for id, name, arguments in calls]
        return {
            "id": "reply",
            "type": "message",
            "role": "assistant",
            "model": "claude-sonnet-4-6",
            "content": [*self.thinking, *uses] if calls else [{"type": "text", "text": "done"}],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS},
        }


class Bedrock(Server):
    settings = None  # without `max_tokens` the model streams
    micros_per_reply = 4500
    thinking = (
        {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": SIGNATURE}}},
        {"reasoningContent": {"redactedContent": "c2VjcmV0"}},
    )

    def model(self):
        provider = BedrockProvider(
            base_url=self.url, region_name="us-east-1", aws_access_key_id="dummy", aws_secret_access_key="dummy"
        )
        return BedrockConverseModel("global.anthropic.claude-sonnet-4-6", provider=provider, settings=self.settings)

    def error(self, status):
        kind = {400: "ValidationException", 429: "ThrottlingException", 500: "InternalServerException"}[status]
        return {"message": self.error_text}, {"x-amzn-ErrorType": kind}

    def reply(self, calls):
        uses = [{"toolUse": {"toolUseId": id, "name": name, "input": arguments}} for id, name, arguments in calls]
        return {
            "output": {
                "message": {"role": "assistant", "content": [*self.thinking, *uses] if calls else [{"text": "done"}]}
            },
            "stopReason": "tool_use" if calls else "end_turn",
            "usage": {
                "inputTokens": INPUT_TOKENS,
                "outputTokens": OUTPUT_TOKENS,
                "totalTokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
            "metrics": {"latencyMs": 1},
        }


class UnstreamedBedrock(Bedrock):
    settings = ModelSettings(max_tokens=4096)


def _converse_stream(reply):
    yield _frame("messageStart", role="assistant")
    for index, block in enumerate(reply["output"]["message"]["content"]):
        deltas = [block]
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            yield _frame("contentBlockStart", contentBlockIndex=index, start=start)
            deltas = [{"toolUse": {"input": json.dumps(use["input"])}}]
        elif thought := block.get("reasoningContent", {}).get("reasoningText"):
            deltas = [{"reasoningContent": {key: value}} for key, value in thought.items()]
        for delta in deltas:
            yield _frame("contentBlockDelta", contentBlockIndex=index, delta=delta)
        yield _frame("contentBlockStop", contentBlockIndex=index)
    yield _frame("messageStop", stopReason=reply["stopReason"])
    yield _frame("metadata", usage=reply["usage"], metrics=reply["metrics"])


def _frame(event, **body):
    """One message of AWS's binary event stream."""
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", event.encode()))
    )
    payload = json.dumps(body).encode()
    prelude = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
