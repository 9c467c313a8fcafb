"""For each capability of pydantic-ai-harness that is let in: a function that makes it, and replies that exercise it."""

from importlib import import_module
from pathlib import Path

import pydantic_ai_harness as harness
from fastmcp import FastMCP
from pydantic_ai import ModelResponse, TextPart, Tool, ToolCallPart, UsageLimits, capabilities
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai_harness import GuardrailResult, SubAgent
from pydantic_ai_harness.ask_user import AskUserResponse
from pydantic_ai_harness.repair_tool_arguments import RepairToolArguments
from pydantic_ai_harness.system_reminders import Reminder

from tests.bridge.differential import call
from tests.bridge.installed import HARNESS
from tests.scripted import Script

NEWEST = HARNESS >= (0, 81)
ECHOES = [call("echo", text="one " * 50), call("echo", text="two " * 50), call("echo", text="three")]
QUESTION = {"header": "Size", "question": "Which?", "options": [{"label": "big"}, {"label": "small"}]}
DELEGATE = call("delegate_task", agent_name="helper", task="help")
PLAN = call("write_plan", items=[{"id": "a", "content": "Feed the cat"}])
BROKEN_JSON = "{'text': 'one',"
WORKFLOW = call("run_workflow", code="await helper(task='help')")


def helper():
    return Script("helped").agent("helper")


def sub_agents(max_calls=None, **options):
    return harness.SubAgents(agents=[SubAgent(helper(), max_calls=max_calls)], agent_folders=None, **options)


def answering(world, *answers):
    """A capability's own model. It gives each answer in turn, and then the last."""

    def respond(messages, info):
        asked = world.effects.count(("asked",))
        world.did("asked")
        answer = answers[min(asked, len(answers) - 1)]
        return ModelResponse(
            [ToolCallPart(info.output_tools[0].name, answer) if info.output_tools else TextPart(answer)]
        )

    return FunctionModel(respond)


def compacting(kind, *arguments, trigger=None, **options):
    """Since 0.81 a strategy does not say when it runs."""
    if NEWEST:
        return [kind(*arguments, **options), capabilities.CompactionThreshold(tokens=150)]
    return [kind(*arguments, **options, **({"max_messages": 4} if trigger is None else trigger))]


def window():
    return compacting(harness.SlidingWindowCompaction, keep_messages=2)[0]


def in_this_folder(capability, path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return [capability(), *([capabilities.LocalWorkspace(".")] if NEWEST else [])]


def repo_context(**options):
    return harness.RepoContext(**options, **({} if NEWEST else {"workspace_dir": Path()}))


def reading_the_repo(world):
    """Since 0.81 it listens to events, so each request is streamed."""

    async def stream(messages, info):
        response = await scripted.function(messages, info)
        calls = [DeltaToolCall("echo", c.args_as_json_str(), tool_call_id=c.tool_call_id) for c in response.tool_calls]
        yield dict(enumerate(calls)) or response.text

    scripted = world.model(*ECHOES)
    model = capabilities.SelectModel(lambda ctx: FunctionModel(scripted.function, stream_function=stream))
    return [*in_this_folder(lambda: repo_context(nested_traversal=False), "AGENTS.md", "Feed the cat."), model]


def hosted(name, module, prefix=""):
    """A vendor's MCP server, played by one in this process."""

    def capability(world):
        server = FastMCP(name)
        server.tool(lambda: world.did("served"), name="serve")
        return getattr(import_module(f"pydantic_ai_harness.{module}"), name)(client=server)

    return capability, [call(f"{prefix}serve" if NEWEST else "serve")] * 2


def limited(world, capability):
    world.profile["usage_limits"] = UsageLimits(request_limit=4)
    return capability


def with_tool(capability, function, **options):
    return [capability, capabilities.Capability(tools=[Tool(function, **options)])]


async def decline(request):
    return AskUserResponse(cancelled=True)


def guard_tools(info):
    verdicts = {"two": GuardrailResult.block("not two"), "thr": GuardrailResult.approve()}
    return verdicts.get(info.args["text"][:3], True)


async def polite(ctx, output):
    return None if output == "done" else "Be polite."


async def broken() -> str:
    raise ValueError("It broke.")


async def shell(command: str) -> str:
    return "ok"


def detecting_loops(world):
    world.profile |= {"loop_guard": False, "max_steps": 9}
    return harness.DetectLoops(window=6, repeated_call_threshold=3, repeated_result_threshold=None)


def routing(world):
    from pydantic_ai_harness.model_router import ModelChoice

    choices = {name: ModelChoice(world.model(*ECHOES, model_name=name), name) for name in ("small", "big")}
    return harness.ModelRouter(choices, answering(world, {"choice": "big"}, {"choice": "small"}), default="small")


def labelling(world):
    """The first reply is another model's."""
    first, rest = world.model(*ECHOES, model_name="first"), world.model(*ECHOES, model_name="rest")
    return [harness.LabelCrossModelHistory(), capabilities.SelectModel(lambda ctx: rest if world.requests else first)]


def in_context(world):
    async def respond(messages, info):
        if "<summary>" in str(messages[-1]):
            return ModelResponse([TextPart("<summary>Echoed.</summary>")])
        return await world.model(*ECHOES).function(messages, info)

    return [*compacting(harness.InContextCompaction), capabilities.SelectModel(lambda ctx: FunctionModel(respond))]


CASES = {
    "AskUser": (lambda _: harness.AskUser(answerer=decline), [call("ask_user_question", questions=[QUESTION])]),
    "ClampOversizedMessages": (
        lambda _: compacting(
            harness.ClampOversizedMessages, trigger={}, max_part_chars=100, keep_head_chars=5, keep_tail_chars=5
        ),
        ECHOES,
    ),
    "ClearToolResults": (lambda _: compacting(harness.ClearToolResults, keep_pairs=1), ECHOES),
    "DayAI": hosted("DayAI", "day_ai", "day_ai_"),
    "DeduplicateFileReads": (
        lambda _: compacting(harness.DeduplicateFileReads, trigger={}, file_key=lambda call: "one file"),
        ECHOES,
    ),
    "DynamicWorkflow": (lambda _: harness.DynamicWorkflow(agents=[helper()], max_agent_calls=2), [WORKFLOW] * 3),
    "FallbackCompaction": (
        lambda _: compacting(harness.FallbackCompaction, [window()], trigger={"max_tokens": 1}),
        ECHOES,
    ),
    "GitHub": hosted("GitHub", "github", "github_"),
    "Grain": hosted("Grain", "grain", "grain_"),
    "InputGuardrail": (lambda world: harness.InputGuardrail(lambda text: bool(world.did("guard", text))), ECHOES),
    "Linear": hosted("Linear", "linear", "linear_"),
    "LogfireMCP": hosted("LogfireMCP", "logfire_mcp", "logfire_"),
    "Notion": hosted("Notion", "notion"),
    "Ordinal": hosted("Ordinal", "ordinal"),
    "OutputGuardrail": (
        lambda _: harness.OutputGuardrail(lambda output: output == "done" or GuardrailResult.retry("politely")),
        ["rude"],
    ),
    "Planning": (lambda _: harness.Planning(), [PLAN, call("read_plan"), *ECHOES]),
    "PostHog": hosted("PostHog", "posthog", "posthog_"),
    "Pylon": hosted("Pylon", "pylon", "pylon_"),
    "RepairToolArguments": (lambda _: RepairToolArguments(), [ToolCallPart("echo", BROKEN_JSON)]),
    "RepoContext": (reading_the_repo, []),
    "ReportContextUsage": (
        lambda world: harness.ReportContextUsage(
            on_usage=lambda usage: world.effects.append(usage.used_tokens), context_window=1000
        ),
        ECHOES,
    ),
    "Skills": (
        lambda _: in_this_folder(
            lambda: harness.Skills("skills"),
            "skills/feeding/SKILL.md",
            "---\nname: feeding\ndescription: How to feed\n---\nUse a bowl.",
        ),
        [call("load_capability", id="feeding"), *ECHOES],
    ),
    "Slack": hosted("Slack", "slack"),
    "SlidingWindowCompaction": (lambda _: compacting(harness.SlidingWindowCompaction, keep_messages=2), ECHOES),
    "SubAgents": (lambda _: sub_agents(), [DELEGATE, DELEGATE]),
    "SubAgents with a limit": (lambda _: sub_agents(max_calls=1), [DELEGATE, DELEGATE]),
    "SummarizingCompaction": (
        lambda world: compacting(harness.SummarizingCompaction, answering(world, "a summary"), keep_messages=2),
        ECHOES,
    ),
    "SystemReminders": (
        lambda _: harness.SystemReminders([Reminder("Once", max_fires=1), Reminder("Often", interval=2)]),
        ECHOES,
    ),
    "TieredCompaction": (
        lambda _: compacting(harness.TieredCompaction, [window()], trigger={}, target_tokens=1),
        ECHOES,
    ),
    "ToolGuardrail": (lambda _: harness.ToolGuardrail(guard_tools), ECHOES),
    "WarnNearLimits": (lambda _: harness.WarnNearLimits(max_iterations=4), ECHOES),
}
_SINCE_0_81 = {
    "AdaptiveReasoning": (lambda _: harness.AdaptiveReasoning(), ECHOES),
    "AnnounceCurrentTime": (lambda _: harness.AnnounceCurrentTime(), ECHOES),
    "AnnounceWorkingDirectory": (lambda _: in_this_folder(harness.AnnounceWorkingDirectory, "a.txt", ""), ECHOES),
    "CompactOnRequest": (lambda _: [harness.CompactOnRequest(), window()], [*ECHOES, call("compact_context"), *ECHOES]),
    "DetectLoops": (detecting_loops, [call("echo", text=text) for text in "abcdefaaa"]),
    "Goal": (lambda _: harness.Goal(goal="Be done.", verify=polite), [ECHOES[0], "rude"]),
    "InContextCompaction": (in_context, ECHOES),
    "LabelCrossModelHistory": (labelling, ECHOES),
    "ModelRouter": (routing, ECHOES),
    "RefineOutput": (lambda _: harness.RefineOutput(rounds=2), ["draft", ECHOES[0], "better"]),
    "RelevanceCompaction": (
        lambda world: compacting(
            harness.RelevanceCompaction,
            answering(world, {"needed_verbatim": 0, "still_matters": 0}),
            keep_tokens=1,
            target_tokens=50,
        ),
        ECHOES,
    ),
    "ReportRemainingBudget": (lambda world: limited(world, harness.ReportRemainingBudget()), ECHOES),
    "ReportToolErrors": (
        lambda _: with_tool(harness.ReportToolErrors(lambda ctx, error: "Try later."), broken),
        [call("broken")],
    ),
    "RequireVerification": (
        lambda _: with_tool(
            harness.RequireVerification(edit_commands=["^edit"]),
            shell,
            metadata={"code_arg_name": "command", "code_arg_language": "shell"},
        ),
        [call("shell", command="edit"), "edited", call("shell", command="pytest")],
    ),
    "ToolBudgets": (
        lambda _: harness.ToolBudgets(total=2, refuse_repeats={"echo"}),
        [ECHOES[0], ECHOES[0], ECHOES[1:]],
    ),
    "ToolCallJudge": (
        lambda world: harness.ToolCallJudge(
            answering(world, {"response": "no"}, {"response": "yes"}), question="Is it harmful?"
        ),
        ECHOES,
    ),
    "WrapUpAtLimits": (lambda world: limited(world, harness.WrapUpAtLimits()), ECHOES),
}
CASES |= _SINCE_0_81 if NEWEST else {}
