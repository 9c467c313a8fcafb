"""Differential cases about tools. Each public function builds an agent in a `World`."""

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolCallPart,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Capability, Hooks, PrepareTools
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.models.test import TestModel

from outlast import Rules
from tests.bridge.differential import call


def _counters(ctx):
    usage = ctx.usage
    return f"step {ctx.run_step}, {usage.requests} requests, {usage.tool_calls} calls, {len(ctx.messages)} messages"


def _flaky(world, **options):
    async def flaky(ctx: RunContext, ok: bool) -> str:
        world.did("flaky", ctx.retry, ctx.last_attempt)
        if not ok:
            raise ModelRetry("try again")
        return "fine"

    return Tool(flaky, **options)


def no_tools(world):
    return Agent(world.model("hi"), name="support", model_settings={"temperature": 0.3, "max_tokens": 50})


def sync_and_async_tools(world):
    def add(a: int, b: int = 2) -> dict:
        return {"sum": a + b, "log": world.did("add", a, b)}

    return world.agent(call("add", a="1"), ["thinking aloud", call("echo", text="x")], tools=[add])


def several_calls_in_a_round(world):
    return world.agent([call("echo", text=text) for text in "abc"], call("echo", text="d"))


def arguments_as_json_text(world):
    return world.agent(ToolCallPart("echo", '{"text": "a"}'), ToolCallPart("echo", ""), ToolCallPart("echo", "{oops"))


def deps_and_context(world):
    async def look(ctx: RunContext[str]) -> str:
        return world.did(ctx.deps, ctx.prompt, ctx.tool_call_id, ctx.metadata, _counters(ctx))

    world.profile["deps"] = lambda run: "the deps"
    return world.agent(call("look"), call("look"), tools=[look], deps_type=str, metadata={"team": "a"})


def tool_sees_its_siblings_in_history(world):
    async def look(ctx: RunContext) -> int:
        return len(ctx.messages[-1].parts)

    return world.agent([call("look"), call("echo")], tools=[look])


def tool_retry(world):
    return world.agent(call("flaky", ok=False), call("flaky", ok=True), tools=[_flaky(world)])


def bad_arguments(world):
    return world.agent(call("flaky", ok="perhaps"), call("flaky", ok=True), tools=[_flaky(world)])


def retry_count_resets_on_success(world):
    return world.agent(*[call("flaky", ok=ok) for ok in (False, True, False, True)], tools=[_flaky(world)])


def retry_count_outlives_other_calls(world):
    return world.agent(call("flaky", ok=False), call("echo"), call("flaky", ok=False), tools=[_flaky(world)])


def retry_and_success_in_one_round(world):
    both = [call("flaky", ok=False), call("flaky", ok=True)]
    return world.agent(both, call("flaky", ok=True), tools=[_flaky(world, max_retries=2)])


def retries_run_out(world):
    return world.agent(*[call("flaky", ok=False)] * 3, tools=[_flaky(world, max_retries=2)])


def tool_reports_failure(world):
    async def broken() -> str:
        raise ToolFailed("out of stock")

    return world.agent(call("broken"), tools=[broken])


def arguments_validator(world):
    def positive(ctx, n):
        if n < 0:
            raise ModelRetry("must be positive")

    async def take(n: int) -> str:
        return world.did("take", n)

    return world.agent(call("take", n=-1), call("take", n=1), tools=[Tool(take, args_validator=positive)])


def prepare_sees_the_counters_of_the_request(world):
    async def prepare(ctx, tool):
        tool.description = f"{_counters(ctx)}, retries {ctx.retries}"
        return tool

    async def own_description(ctx: RunContext) -> str:
        return ctx.tools["flaky"].description

    replies = call("flaky", ok=False), call("own_description"), call("flaky", ok=True), call("own_description")
    return world.agent(*replies, tools=[_flaky(world, prepare=prepare), own_description])


def prepare_tools_withdraws_a_tool(world):
    async def first_request_only(ctx, tools):
        return tools if (ctx.run_step, ctx.usage.requests) == (1, 0) else []

    return world.agent(call("echo"), capabilities=[PrepareTools(first_request_only)])


def toolset_appears_mid_run(world):
    async def late() -> str:
        return world.did("late")

    agent = world.agent(call("echo"), call("late"))
    agent.toolset(lambda ctx: FunctionToolset([late]) if ctx.run_step > 1 else None)
    return agent


def tool_return_with_content_and_metadata(world):
    async def chart(n: int) -> ToolReturn:
        image = BinaryContent(b"\x89PNG\xff", media_type="image/png")
        return ToolReturn({"n": n}, content=[f"chart {n}", image], metadata={"rows": n})

    return world.agent([call("chart", n=1), call("echo"), call("chart", n=2)], tools=[chart])


def tool_search(world):
    async def weather(city: str) -> str:
        """Get the weather."""
        return world.did("weather", city)

    replies = call("search_tools", queries=["weather"]), call("weather", city="Oslo"), call("weather", city="Rome")
    return world.agent(*replies, tools=[Tool(weather, defer_loading=True)])


def deferred_tool_called_before_a_search(world):
    async def weather() -> str:
        return world.did("weather")

    replies = call("weather"), call("search_tools", queries=["weather"]), call("weather")
    return world.agent(*replies, tools=[Tool(weather, defer_loading=True)])


def _billing(world):
    async def invoice() -> str:
        return world.did("invoice")

    return Capability(id="billing", description="Bills", instructions="Be exact.", tools=[invoice], defer_loading=True)


def model_loads_a_capability(world):
    return world.agent(call("load_capability", id="billing"), call("invoice"), capabilities=[_billing(world)])


def tool_loads_a_capability(world):
    async def unlock(ctx: RunContext) -> bool:
        return ctx.load_capability("billing")

    return world.agent(call("unlock"), call("invoice"), tools=[unlock], capabilities=[_billing(world)])


def capability_without_an_id(world):
    async def chart() -> ToolReturn:
        return ToolReturn("drawn", content="the chart")

    return world.agent(call("chart"), call("echo"), capabilities=[Capability(instructions="Draw.", tools=[chart])])


def two_searches_find_the_same_tool(world):
    async def weather() -> str:
        return world.did("weather")

    searches = [call("search_tools", queries=["weather"]), call("search_tools", queries=["the weather"])]
    return world.agent(searches, call("weather"), tools=[Tool(weather, defer_loading=True)])


def search_beside_a_refused_output(world):
    async def weather() -> str:
        return world.did("weather")

    mixed = [call("search_tools", queries=["weather"]), call("final_result", response="x")]
    replies = mixed, call("weather"), call("final_result", response=1)
    return world.agent(*replies, tools=[Tool(weather, defer_loading=True)], output_type=int)


def tool_hooks_fire_once(world):
    hooks = Hooks()

    @hooks.on.before_tool_execute
    async def before(ctx, *, call, tool_def, args):
        return {"text": world.did("before", args)}

    @hooks.on.after_tool_execute
    async def after(ctx, *, call, tool_def, args, result):
        return world.did("after", result)

    return world.agent(call("echo", text="a"), capabilities=[hooks])


def nested_agent_usage(world):
    async def ask(ctx: RunContext) -> str:
        return (await Agent(TestModel()).run("inner", usage=ctx.usage)).output

    agent = world.agent([call("ask"), call("ask")], call("echo"), tools=[ask])
    agent.instructions(lambda ctx: f"{_counters(ctx)}, {ctx.usage.input_tokens} tokens")
    return agent


def _limited(world, **limits):
    world.profile["usage_limits"] = UsageLimits(**limits)
    return world.agent(call("echo", text="a"), [call("echo", text="b"), call("echo", text="c")])


def request_limit(world):
    return _limited(world, request_limit=2)


def token_limit(world):
    return _limited(world, total_tokens_limit=150)


def tool_calls_limit_stops_a_whole_round(world):
    return _limited(world, tool_calls_limit=2)


def tool_calls_limit_just_met(world):
    return _limited(world, tool_calls_limit=3)


def tool_calls_limit_with_an_approval(world):
    world.profile["usage_limits"] = UsageLimits(tool_calls_limit=2)
    return world.agent([call("echo"), call("flaky", ok=True)], tools=[_flaky(world, requires_approval=True)])


def requires_approval(world):
    async def refund(ctx: RunContext, amount: int) -> str:
        return world.did("refund", amount, ctx.tool_call_approved)

    return world.agent([call("echo"), call("refund", amount=5)], tools=[Tool(refund, requires_approval=True)])


def approval_required_by_the_tool(world):
    async def refund(ctx: RunContext, amount: int) -> str:
        world.did("entered", ctx.tool_call_approved)
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return world.did("refund", amount)

    return world.agent(call("refund", amount=5), tools=[refund])


def approval_required_by_the_policy(world):
    world.profile["policy"] = Rules(write="ask")
    return world.agent(call("echo", text="a"), call("echo", text="b"))


def approved_call_retries(world):
    replies = call("flaky", ok=False), call("flaky", ok="perhaps"), call("flaky", ok=True)
    return world.agent(*replies, tools=[_flaky(world, requires_approval=True, max_retries=2)])


def nested_call_through_the_tool_manager(world):
    async def run_code(ctx: RunContext) -> str:
        return await ctx.tool_manager.handle_call(ToolCallPart("echo", {"text": "inner"}, "nested"))

    return world.agent(call("run_code"), tools=[run_code])
