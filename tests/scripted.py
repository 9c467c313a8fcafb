"""Scripted models, and ways to read what they were sent."""

from copy import deepcopy

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel


def call(tool, id=None, **arguments):
    return ToolCallPart(tool, arguments, **({"tool_call_id": id} if id is not None else {}))


class Script:
    """A model whose nth reply is the nth given, then "done". It counts replies in the history, so it has no state.

    A reply is text, a call, a list of parts, a `ModelResponse`, or a function of the messages that gives one.
    """

    def __init__(self, *replies):
        self.replies = replies
        self.requests = []
        self.infos = []

    def agent(self, name="support", **options):
        return Agent(FunctionModel(self.respond), name=name, **options)

    async def respond(self, messages, info):
        self.requests.append(messages)
        self.infos.append(info)
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        reply = self.replies[turn] if turn < len(self.replies) else "done"
        reply = deepcopy(reply(messages) if callable(reply) else reply)
        if isinstance(reply, ModelResponse):
            return reply
        parts = reply if isinstance(reply, list) else [reply]
        return ModelResponse([TextPart(part) if isinstance(part, str) else part for part in parts])

    @property
    def results(self):
        """Every tool result in the last request."""
        return [part for message in self.requests[-1] for part in message.parts if isinstance(part, ToolReturnPart)]


def run(deployment, input="hello", kind="support", **settings):
    """Start a run and return it once it has ended or is suspended."""
    return deployment.client.wait(deployment.client.start(kind, input, **settings).run_id)


def event_types(deployment, run):
    return [event.type for event in deployment.client.events(run.run_id)]


def stored_results(deployment, run):
    messages = deployment.client.messages(run.run_id)
    return [part for message in messages for part in message["parts"] if part["part_kind"] == "tool-return"]
