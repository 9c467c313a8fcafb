"""Each capability of pydantic-ai-harness either matches `agent.run` or is refused."""

from pathlib import Path

import pydantic_ai_harness as harness
import pytest
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability, PrefixTools
from pydantic_ai_harness import GuardrailResult, SubAgent
from pydantic_ai_harness.ask_user import AskUserResponse
from pydantic_ai_harness.memory import SqliteMemoryStore
from pydantic_ai_harness.planning import SqlitePlanStore
from pydantic_ai_harness.repair_tool_arguments import RepairToolArguments
from pydantic_ai_harness.system_reminders import Reminder

from outlast import Harness
from tests.bridge.differential import call, differences, under_agent_run, under_outlast
from tests.scripted import Script, run

ECHOES = [call("echo", text="one " * 50), call("echo", text="two"), call("echo", text="three")]
QUESTION = {"header": "Size", "question": "Which?", "options": [{"label": "big"}, {"label": "small"}]}
DELEGATE = call("delegate_task", agent_name="helper", task="help")
PLAN = call("write_plan", items=[{"id": "a", "content": "Feed the cat"}])
REMEMBER = call("write_memory", content="Feed the cat")


def helper():
    return Script("helped").agent("helper")


def sub_agents(max_calls=None, **options):
    return harness.SubAgents(agents=[SubAgent(helper(), max_calls=max_calls)], agent_folders=None, **options)


def window():
    return harness.SlidingWindowCompaction(max_messages=4, keep_messages=2)


def summarizing(world):
    model = Script(ModelResponse([TextPart("a summary")])).agent().model
    return harness.SummarizingCompaction(model, max_messages=4, keep_messages=2)


def reporting(world):
    return harness.ReportContextUsage(lambda usage: world.effects.append(usage.used_tokens), context_window=1000)


async def decline(request):
    return AskUserResponse(cancelled=True)


def skills(world):
    Path("skills/feeding").mkdir(parents=True, exist_ok=True)
    Path("skills/feeding/SKILL.md").write_text("---\nname: feeding\ndescription: How to feed\n---\nUse a bowl.")
    return harness.Skills("skills")


def guard_tools(info):
    verdicts = {"two": GuardrailResult.block("not two"), "three": GuardrailResult.approve()}
    return verdicts.get(info.args["text"], True)


MATCHING = {
    "AskUser": (lambda _: harness.AskUser(answerer=decline), [call("ask_user_question", questions=[QUESTION])]),
    "ClampOversizedMessages": (
        lambda _: harness.ClampOversizedMessages(max_part_chars=100, keep_head_chars=5, keep_tail_chars=5),
        ECHOES,
    ),
    "ClearToolResults": (lambda _: harness.ClearToolResults(max_messages=3, keep_pairs=1), ECHOES),
    "DeduplicateFileReads": (lambda _: harness.DeduplicateFileReads(lambda call: "one file"), ECHOES),
    "FallbackCompaction": (lambda _: harness.FallbackCompaction([window()], max_tokens=1), ECHOES),
    "InputGuardrail": (lambda world: harness.InputGuardrail(lambda text: bool(world.did("guard", text))), ECHOES),
    "OutputGuardrail": (
        lambda _: harness.OutputGuardrail(lambda output: output == "done" or GuardrailResult.retry("politely")),
        ["rude"],
    ),
    "Planning": (lambda _: harness.Planning(), [PLAN, call("read_plan"), *ECHOES]),
    "RepairToolArguments": (lambda _: RepairToolArguments(), [ToolCallPart("echo", "{'text': 'one',")]),
    "ReportContextUsage": (reporting, ECHOES),
    "Skills": (skills, [call("load_capability", id="feeding"), *ECHOES]),
    "SlidingWindowCompaction": (lambda _: window(), ECHOES),
    "SubAgents": (lambda _: sub_agents(), [DELEGATE, DELEGATE]),
    "SubAgents with a limit": (lambda _: sub_agents(max_calls=1), [DELEGATE, DELEGATE]),
    "SystemReminders": (
        lambda _: harness.SystemReminders([Reminder("Once", max_fires=1), Reminder("Often", interval=2)]),
        ECHOES,
    ),
    "SummarizingCompaction": (summarizing, ECHOES),
    "TieredCompaction": (lambda _: harness.TieredCompaction([window()], target_tokens=1), ECHOES),
    "ToolGuardrail": (lambda _: harness.ToolGuardrail(guard_tools), ECHOES),
    "WarnNearLimits": (lambda _: harness.WarnNearLimits(max_iterations=4), ECHOES),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def case_of(capability, replies, accepted=False):
    def case(world):
        made = capability(world)
        if accepted:
            world.profile["accept_capabilities"] = [type(made)]
        return world.agent(*replies, capabilities=[made] if made else [])

    return case


@pytest.mark.filterwarnings("ignore:.*on_usage")  # its successor needs a model that streams
@pytest.mark.parametrize("name", MATCHING)
def test_a_capability_that_is_let_in_matches_agent_run(deploy, name):
    capability, replies = MATCHING[name]
    case = case_of(capability, replies)
    theirs = under_agent_run(case)

    assert theirs["end"] == "completed"
    assert differences(under_agent_run(case_of(lambda _: None, replies)), theirs), "the case does not exercise it"
    assert not differences(under_outlast(case, deploy(Script().agent()), cold=True), theirs)


@pytest.mark.parametrize(
    ("capability", "advice"),
    [
        (lambda: harness.Advisor("test"), "state for a run in memory"),
        (lambda: harness.BackgroundTools(), "Use `read_only` tools"),
        (lambda: harness.CapabilityCreation(Path("made")), "on its disk"),
        (lambda: harness.CodeMode(), "Use plain tools"),
        (lambda: harness.Coder(), "cannot run in steps"),
        (lambda: harness.DynamicWorkflow(agents=[helper()]), "Use `SubAgents`"),
        (lambda: harness.FileSystem(), "Use it on a file system that all workers share"),
        (lambda: harness.Memory(), "PostgresMemoryStore"),
        (lambda: planning("store"), "PostgresPlanStore"),
        (lambda: harness.RepoContext(Path()), "state for a run in memory"),
        (lambda: harness.Shell(), "Use a tool that runs commands in a sandbox"),
        (lambda: PrefixTools(harness.Shell(), prefix="x"), "Shell"),
        (lambda: type("OwnShell", (harness.Shell,), {})(), "OwnShell"),
        (lambda: harness.SpendLimits(), "Use `usage_limits`"),
        (lambda: harness.StepPersistence(), "Use the run's own events"),
        (lambda: sub_agents(inherit_tools=True), "unseen by its policy"),
        (lambda: sub_agents(include_self=True), "unseen by its policy"),
        (lambda: harness.ToolOutputLimits(), "Use `tool_output_limit`"),
        (lambda: harness.TrajectoryJudge(model="test"), "state for a run in memory"),
        (lambda: harness.WarnOnCacheBusts(), "state for a run in memory"),
    ],
)
def test_any_other_is_refused(capability, advice):
    with pytest.raises(ValueError, match=f"{advice}.*accept_capabilities"):
        Harness().add(Script().agent(capabilities=[capability()]))


@pytest.mark.parametrize(("name", "advice"), [("DetectLoops", "the loop guard"), ("ToolBudgets", "`usage_limits")])
def test_those_of_later_releases_are_refused_by_their_module_and_name(name, advice):
    later = type(name, (AbstractCapability,), {"__module__": "pydantic_ai_harness.later"})
    with pytest.raises(ValueError, match=f"Use {advice}"):
        Harness().add(Script().agent(capabilities=[later()]))


def test_a_subclass_that_adds_state_is_refused():
    class Counting(harness.ToolGuardrail):
        async def for_run(self, ctx):
            return Counting()

    with pytest.raises(ValueError, match="Counting"):
        Harness().add(Script().agent(capabilities=[Counting()]))


@pytest.mark.parametrize(
    ("capability", "replies"),
    [
        (lambda _: harness.CodeMode(), [call("run_code", code="x = 1"), call("run_code", code="x")]),
        (lambda _: harness.Memory(), [REMEMBER]),
    ],
)
def test_what_is_refused_would_have_gone_wrong(deploy, capability, replies):
    case = case_of(capability, replies, accepted=True)

    ours = under_outlast(case, deploy(Script().agent()), cold=True)

    assert ours["end"] == "completed"
    assert differences(ours, under_agent_run(case))


def planning(name):
    return harness.Planning(store=SqlitePlanStore(f"{name}.db"))


def memory(name):
    return harness.Memory(SqliteMemoryStore(database=f"{name}.db"))


@pytest.mark.parametrize(
    ("capability", "replies"),
    [
        (planning, [PLAN, call("read_plan")]),
        (memory, [REMEMBER, *ECHOES]),
        (lambda _: harness.CodeMode(), [call("run_code", code="await echo(text='one')")]),
    ],
)
def test_an_accepted_one_that_leaves_nothing_in_memory_matches_agent_run(deploy, capability, replies):
    ours = under_outlast(case_of(lambda _: capability("ours"), replies, True), deploy(Script().agent()), cold=True)

    assert ours["end"] == "completed"
    assert not differences(ours, under_agent_run(case_of(lambda _: capability("theirs"), replies)))


@pytest.mark.parametrize(("capability", "write"), [(planning, PLAN), (memory, REMEMBER)])
def test_a_store_outlives_a_lost_worker(deploy, capability, write):
    script, made = Script(write), capability("store")
    deployment = deploy(script.agent(capabilities=[made]), accept_capabilities=[type(made)])
    deployment.crash_next("tool")

    assert run(deployment).output == "done"
    reminders = [part.content for part in script.requests[-1][-1].parts if part.part_kind == "user-prompt"]
    assert str(reminders).count("Feed the cat") == 1
