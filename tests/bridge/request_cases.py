"""Differential cases about what a request holds and who answers it. Each public function builds an agent."""

from dataclasses import replace
from pathlib import Path

from pydantic_ai import (
    AbstractToolset,
    Agent,
    ModelRequest,
    ModelResponse,
    RunContext,
    UserPromptPart,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    CombinedCapability,
    Hooks,
    Instrumentation,
    ModelFallback,
    ProcessHistory,
    ReinjectSystemPrompt,
    WrapperCapability,
)
from pydantic_ai.capabilities.compaction import CompactionResult
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import CompactionPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from tests.bridge.differential import call
from tests.bridge.installed import CONFORMANCE_CALLS

_THREE_ROUNDS = [call("echo", text=text) for text in "abc"]


def _prompted(world, *replies, **options):
    agent = world.agent(*replies or _THREE_ROUNDS, system_prompt="Static.", instructions="Be brief.", **options)
    agent.system_prompt(lambda: f"Once, after {len(world.requests)} requests.")

    @agent.system_prompt(dynamic=True)
    def dynamic():
        return f"Dynamic, after {len(world.requests)} requests."

    agent.instructions(lambda ctx: world.did("instructions", ctx.run_step, ctx.usage.requests))
    return agent


def system_prompts_and_instructions(world):
    return _prompted(world)


def model_settings_by_step(world):
    return world.agent(call("echo"), model_settings=lambda ctx: {"temperature": ctx.run_step / 10})


def processor_keeps_a_window(world):
    def window(messages):
        world.did("process", len(messages))
        return messages if len(messages) < 4 else [messages[0], *messages[-2:]]

    return world.agent(*_THREE_ROUNDS, capabilities=[ProcessHistory(window)])


def processor_rewrites_an_earlier_message(world):
    def stamp(messages):
        return [replace(messages[0], parts=[UserPromptPart(messages[0].parts[0].content + "!")]), *messages[1:]]

    return world.agent(*_THREE_ROUNDS, capabilities=[ProcessHistory(stamp)])


def processor_leaves_adjacent_requests(world):
    def remind(messages):
        return [*messages, ModelRequest([UserPromptPart("Reminder.")])]

    return world.agent(*_THREE_ROUNDS, capabilities=[ProcessHistory(remind)])


def tool_requests_compaction(world):
    class Summarise(AbstractCapability):
        async def compact_history(self, ctx, request):
            part = CompactionPart(world.did("summary", request.reason, request.focus, len(request.messages)))
            return CompactionResult(messages=[ModelResponse([part]), *request.messages[-2:]], part=part, handler="test")

    async def tidy(ctx: RunContext) -> str:
        ctx.request_compaction(focus="orders")
        return "asked"

    return world.agent(call("echo"), call("tidy"), call("echo", text="b"), tools=[tidy], capabilities=[Summarise()])


def model_hooks_fire_once(world):
    hooks = Hooks()

    @hooks.on.before_model_request
    async def before(ctx, request_context):
        world.did("before", ctx.run_step)
        return request_context

    @hooks.on.after_model_request
    async def after(ctx, *, request_context, response):
        return replace(response, metadata={"seen": world.did("after", ctx.run_step)})

    return world.agent(call("echo"), capabilities=[hooks])


def _enqueuing(world, *replies):
    async def note(ctx: RunContext, priority: str) -> str:
        ctx.enqueue(f"a note, {priority}", priority=priority)
        return "noted"

    return world.agent(*replies, tools=[note])


def enqueue_asap(world):
    return _enqueuing(world, [call("note", priority="asap"), call("echo")], call("echo", text="b"))


def enqueue_when_idle(world):
    return _enqueuing(world, call("note", priority="when_idle"), call("echo"), "first answer", "second answer")


def enqueue_both_ways(world):
    return _enqueuing(world, [call("note", priority="when_idle"), call("note", priority="asap")], "first", "second")


def _down(world):
    async def down(messages, info):
        raise ModelHTTPError(503, world.did("down"))

    return FunctionModel(down)


def fallback_model(world):
    agent = world.agent()
    agent.model = FallbackModel(_down(world), world.model(call("echo")))
    return agent


def _falling_back(world, **options):
    agent = world.agent(capabilities=[ModelFallback(world.model(*_THREE_ROUNDS), **options)])
    agent.model = _down(world)
    return agent


def model_fallback(world):
    return _falling_back(world)


def sticky_model_fallback(world):
    return _falling_back(world, sticky=True)


def instrumentation(world):
    return world.agent(call("echo"), capabilities=[Instrumentation()])


def combined_and_wrapped_capabilities(world):
    capability = CombinedCapability(
        [WrapperCapability(ProcessHistory(lambda messages: messages[:1] + messages[1:][-2:]))]
    )
    return world.agent(*_THREE_ROUNDS, capabilities=[capability])


def _forget_the_system_prompt(messages):
    return [replace(m, parts=[p for p in m.parts if p.part_kind != "system-prompt"]) for m in messages]


def reinjected_system_prompt(world):
    return _prompted(world, capabilities=[ProcessHistory(_forget_the_system_prompt), ReinjectSystemPrompt()])


def _conforming(calls):
    def case(world):
        built = calls.build(Path("unused"))
        return Agent(
            world.model(*[call(tool, **arguments) for tool, arguments in calls.made], profile=calls.model_profile),
            name="support",
            toolsets=[item for item in built if isinstance(item, AbstractToolset)],
            capabilities=[item for item in built if not isinstance(item, AbstractToolset)],
        )

    return case


CONFORMANCE = {f"conformance_{name}": _conforming(calls) for name, calls in CONFORMANCE_CALLS.items()}
