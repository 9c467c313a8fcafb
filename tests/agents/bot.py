"""A model that is scripted by what it was last told, since a named agent's history has no fixed length."""

from copy import deepcopy

from pydantic_ai import ModelResponse, RequestUsage, TextPart, ToolReturnPart, UserPromptPart

from outlast.features.agents.options import PROMPT
from outlast.features.followups import WAKE
from tests.loop.shop import Shop
from tests.scripted import call

AGENT, SCOPE = "support/a", "agent:support/a"
_NAMES = {WAKE: "followup", PROMPT: "tick"}


class Bot(Shop):
    """`Bot(hi=[call(...), "hello"])` gives those replies to "hi", and then `re: hi`. Each costs 10 tokens."""

    def __init__(self, **replies):
        super().__init__()
        self.replies, self.heard = replies, []

    async def respond(self, messages, info):
        self.requests.append(messages)
        self.infos.append(info)
        at, said = [(i, p.content) for i, m in enumerate(messages) for p in m.parts if isinstance(p, UserPromptPart)][
            -1
        ]
        said = "episodes" if said.startswith('[{"id"') else _NAMES.get(said, said)
        turn = sum(isinstance(m, ModelResponse) and bool(m.model_name) for m in messages[at:])  # its own
        self.heard += [said] * (turn == 0)
        reply = [*self.replies.get(said, ()), *[f"re: {said}"] * (turn + 1)][turn]
        reply = reply(messages) if callable(reply) else deepcopy(reply)
        reply = await reply if hasattr(reply, "__await__") else reply
        parts = [TextPart(p) if isinstance(p, str) else p for p in (reply if isinstance(reply, list) else [reply])]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=7, output_tokens=3))

    @property
    def result(self):
        """The last tool result that it was sent."""
        parts = [part for messages in self.requests for part in messages[-1].parts]
        return [part.content for part in parts if isinstance(part, ToolReturnPart)][-1]

    @property
    def tools(self):
        return {tool.name for tool in self.infos[-1].function_tools}


def fail(messages):
    raise ValueError("the model broke")


def remember(content, **arguments):
    return call("memory", action="add", content=content, **arguments)


def book(minutes=5, prompt="check the parcel"):
    return call("schedule_followup", prompt=prompt, delay_minutes=minutes)


def tell(deployment, *inputs, agent=AGENT, **options):
    """Send each, and return the agent once it is no longer running."""
    for input in inputs:
        deployment.client.send(agent, input, **options)
    return deployment.client.wait_for_agent(agent, tenant=options.get("tenant"))


def texts(deployment, agent=AGENT):
    parts = [part for message in deployment.client.agent_messages(agent) for part in message["parts"]]
    return [part["content"] for part in parts if part["part_kind"] in ("user-prompt", "text")]


def ops(deployment):
    """Every run, oldest first."""
    return list(deployment.client.runs())[::-1]


def step_until(deployment, condition):
    while not condition():
        assert deployment.step()
