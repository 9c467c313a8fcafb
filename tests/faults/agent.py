"""An agent that follows the plan in its input, and journals each execution under a nonce that its result carries."""

import base64
import json
import random
import secrets

from pydantic_ai import Agent, FunctionToolset, ModelResponse, RequestUsage, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Rules, current_call
from outlast.loop.step import CURRENT_STEP

TOOLS = {
    "read": {"effect": "read_only"},
    "read_much": {"effect": "read_only"},
    "write": {},
    "once": {"at_most_once": True},
    "gated": {},
    "gated_once": {"at_most_once": True},
}
WEIGHTS = (8, 1, 4, 3, 5, 2)
TOO_BIG_FOR_A_ROW = base64.b64encode(random.Random(0).randbytes(70_000)).decode()

CLAIMS = []


def _noted(claim):
    return [claim.run.sequence, claim.task.attempt, claim.task.name, claim.run.id]


def noting_claims(perform):
    """A replaced worker may run late, so executions are ordered by their claims and not by when they ran."""

    def noting(self, claim, *rest):
        CLAIMS.append(_noted(claim))
        try:
            return perform(self, claim, *rest)
        finally:
            CLAIMS.pop()

    return noting


def plan(rng, tag):
    """The body of a request that starts a run."""
    rounds = [rng.choices(list(TOOLS), WEIGHTS, k=rng.choice((1, 2, 2, 3))) for _ in range(rng.choice((1, 1, 1, 2)))]
    context = {"padding": TOO_BIG_FOR_A_ROW} if rng.random() < 0.03 else {}
    spending = {"tenant": "acme", "budget_tokens": rng.choice((None,) * 9 + (12_000,))}
    return {"kind": "planned", "input": json.dumps([tag, rounds]), "context": context, **spending}


def decision(rng):
    amount = rng.randrange(2, 10**6)
    return rng.choice(
        [
            {"decision": "approve"},
            {"decision": "edit", "arguments": {"amount": amount}},
            {"decision": "reject", "reason": str(amount)},
        ]
    )


def deps_of(inside):
    async def deps(info):
        await inside("deps")

    return deps


def build(note, inside, *, can_be_held=False):
    """`note(entry)` journals. `await inside(what)`, in each "model", "tool", "deps" or "listing", may raise."""

    class Remote(FunctionToolset):
        async def get_tools(self, context):
            await inside("listing")
            return {}

    async def execute(what, tag, step, **facts):
        nonce = secrets.token_hex(8)
        note(
            {
                "what": what,
                "tag": tag,
                "step": step,
                "nonce": nonce,
                "claimed": _noted(CURRENT_STEP.get().claim),
                **facts,
            }
        )
        await inside(what)
        return nonce

    async def respond(messages, info):
        tag, rounds = json.loads(messages[0].parts[0].content)
        turn = len(messages) // 2
        tools = rounds[turn] if turn < len(rounds) else []
        calls = [ToolCallPart(tool, {"amount": 1}, f"call-{turn}-{i}") for i, tool in enumerate(tools)]
        text = TextPart(await execute("model", tag, f"turn-{turn}"))
        return ModelResponse([text, *calls], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def tool(context: RunContext, amount: int) -> str:
        tag, name = json.loads(context.messages[0].parts[0].content)[0], context.tool_name
        nonce = await execute("tool", tag, context.tool_call_id, tool=name, amount=amount, key=current_call().key)
        return f"{nonce} {TOO_BIG_FOR_A_ROW if name == 'read_much' else ''}"

    agent = Agent(FunctionModel(respond), name="planned", toolsets=[] if can_be_held else [Remote()])
    for name, metadata in TOOLS.items():
        agent.tool(tool, name=name, metadata=metadata)
    harness = Harness(tool_output_limit=0)
    harness.add(agent, deps=deps_of(inside), policy=Rules(tools={"gated": "ask", "gated_once": "ask"}))
    return harness
