"""Differential cases about how a run ends. Each public function builds an agent in a `World`."""

from pydantic import BaseModel
from pydantic_ai import AgentRunResult, ModelRetry, NativeOutput, PromptedOutput, RunContext, TextOutput, ToolOutput
from pydantic_ai.capabilities import Hooks

from outlast import Rules
from tests.bridge.differential import call


class _Answer(BaseModel):
    n: int


def _final(n):
    return call("final_result", n=n)


def _validated(world, agent):
    @agent.output_validator
    async def positive(ctx, answer):
        world.did("validate", answer, ctx.retry)
        if answer.n < 0:
            raise ModelRetry("must be positive")
        return answer

    return agent


def output_tool(world):
    return world.agent(call("echo"), _final(1), output_type=_Answer)


def renamed_output_tool(world):
    async def final_result() -> str:
        return world.did("an ordinary tool")

    output = ToolOutput(_Answer, name="answer")
    return world.agent(call("final_result"), call("answer", n=1), output_type=output, tools=[final_result])


def native_output(world):
    profile = {"supports_json_schema_output": True}
    return world.agent(call("echo"), '{"n": "x"}', '{"n": 1}', output_type=NativeOutput(_Answer), profile=profile)


def prompted_output(world):
    return world.agent(call("echo"), '{"n": 1}', output_type=PromptedOutput(_Answer))


def output_function(world):
    async def close(ctx: RunContext, n: int) -> str:
        world.did("close", n, ctx.retry)
        if n < 0:
            raise ModelRetry("must be positive")
        return f"closed {n}"

    return world.agent(_final(-1), _final(1), output_type=close)


def text_output_function(world):
    def words(text: str) -> list[str]:
        return world.did(text).split()

    return world.agent("a b", output_type=TextOutput(words))


def no_output_is_allowed(world):
    return world.agent(call("echo"), [], output_type=str | None)


def empty_response_is_retried(world):
    return world.agent(call("echo"), [], "at last")


def text_in_place_of_the_output_tool(world):
    return world.agent("just text", _final(1), output_type=_Answer)


def output_validator_retries(world):
    return _validated(
        world, world.agent(_final(-1), call("echo"), _final("x"), _final(1), output_type=_Answer, retries=2)
    )


def output_retries_run_out(world):
    return _validated(world, world.agent(_final(-1), call("echo"), _final(-2), _final(1), output_type=_Answer))


def text_output_retries_run_out(world):
    replies = '{"n": -1}', call("echo"), '{"n": -2}', '{"n": 1}'
    return _validated(world, world.agent(*replies, output_type=PromptedOutput(_Answer)))


def _submitter(world):
    async def submit(ctx: RunContext) -> str:
        await ctx.submit_output("final_result", {"n": 7})
        return world.did("submitted")

    return submit


def _after_run(world):
    hooks = Hooks()

    @hooks.on.after_run
    async def after(ctx, *, result):
        result.output = world.did("after_run", repr(result.output))
        return result

    return hooks


def tool_submits_the_output(world):
    return _validated(world, world.agent(call("submit"), output_type=_Answer, tools=[_submitter(world)]))


def after_run_sees_a_submitted_output(world):
    tools = [_submitter(world)]
    return world.agent(call("submit"), output_type=[_Answer, str], tools=tools, capabilities=[_after_run(world)])


def after_run_changes_the_output_once(world):
    return world.agent(call("echo"), call("echo", text="b"), capabilities=[_after_run(world)])


def _recovery(world):
    hooks = Hooks()

    @hooks.on.run_error
    async def recover(ctx, *, error):
        return AgentRunResult(world.did("on_run_error", type(error).__name__))

    return hooks


def on_run_error_ignores_steps_and_approvals(world):
    world.profile["policy"] = Rules(write="ask")
    return world.agent(call("echo"), capabilities=[_recovery(world)])


def _mixed(strategy, *replies, output_type=_Answer):
    def case(world):
        async def refuse() -> str:
            raise ModelRetry(world.did("refuse"))

        tools = [refuse, _submitter(world)]
        return _validated(world, world.agent(*replies, output_type=output_type, end_strategy=strategy, tools=tools))

    return case


_MIXES = {
    "tool_then_output": [[call("echo"), _final(1)]],
    "output_then_tool": [[_final(1), call("echo")]],
    "refused_output_and_tool": [[call("echo"), _final(-1)], _final(2)],
    "refused_output_twice": [[call("echo"), _final("x")], [call("echo", text="b"), _final("y")], _final(2)],
    "two_outputs_and_tool": [[call("echo"), _final(1), _final(2)]],
    "retried_tool_and_output": [[call("refuse"), _final(1)], _final(2)],
    "submission_and_tool": [[call("submit"), call("echo")]],
    "submission_and_retried_tool": [[call("submit"), call("refuse")], _final(2)],
    "submission_and_refused_output": [[call("submit"), _final("x")], _final(2)],
    "submission_and_output_refused_by_the_validator": [[call("submit"), _final(-1)], _final(2)],
    "submission_and_two_refused_outputs": [[call("submit"), _final("x"), _final("y")], _final(2)],
    "refused_output_then_submission": [[call("echo"), _final("x")], call("submit")],
    "submission_and_output": [[call("submit"), _final(1)]],
}
_PROMPTED_MIXES = {
    "text_output_and_tool": [['{"n": 1}', call("echo")], '{"n": 2}'],
    "refused_text_output_and_tool": [['{"n": -1}', call("echo")], '{"n": 2}'],
    "refused_text_output_and_submission": [['{"n": -1}', call("submit")], '{"n": 2}'],
}
END_STRATEGIES = {
    f"{strategy}_{name}": _mixed(strategy, *replies, output_type=output_type)
    for strategy in ("early", "graceful", "exhaustive")
    for mixes, output_type in ((_MIXES, _Answer), (_PROMPTED_MIXES, PromptedOutput(_Answer)))
    for name, replies in mixes.items()
}
