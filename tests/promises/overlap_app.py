"""One user's app, which both the release and today's code run. So it uses only public names."""

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Rules

ASKS = Rules(write="ask")


def build(did, **support):
    """`did` is told of each model call and tool call while it is in flight. `support` adds to that kind's profile.

    "refund A" calls a tool that waits for approval, and "helper refund A" delegates that. The answer is "re: <input>".
    """

    async def respond(messages, info):
        said = [(at, p.content) for at, m in enumerate(messages) for p in m.parts if isinstance(p, UserPromptPart)]
        at, text = said[-1]
        turn = sum(isinstance(message, ModelResponse) for message in messages[at:])
        did(f"turn {turn} of {text}")
        verb, _, rest = text.partition(" ")
        if turn == 0 and verb in ("refund", "lookup"):
            part = ToolCallPart(verb, {"order": rest})
        elif turn == 0 and verb in ("helper", "far"):
            part = ToolCallPart("delegate", {"agent": verb, "task": rest})
        else:
            part = TextPart(f"re: {text}")
        return ModelResponse([part], usage=RequestUsage(input_tokens=7, output_tokens=3))

    def agent(name):
        agent = Agent(FunctionModel(respond), name=name)

        @agent.tool_plain
        def refund(order: str) -> str:
            did(f"refund {order}")
            return "refunded"

        @agent.tool_plain(metadata={"effect": "read_only"})
        def lookup(order: str) -> str:
            did(f"lookup {order}")
            return "found"

        return agent

    harness = Harness()
    harness.add(agent("support"), policy=ASKS, **support)
    harness.add(agent("lead"), mandate={"peers": ["helper", "far"]}, approval_timeout=7200)
    harness.add(agent("helper"), policy=ASKS, max_steps=5)
    harness.peer("far", "support/far")
    return harness
