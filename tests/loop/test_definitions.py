"""What an agent's definition and a run's own choices do."""

import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    ExternalToolset,
    FunctionToolset,
    ModelRequest,
    ModelRetry,
    RunContext,
    ToolDefinition,
    ToolReturnPart,
    UsageLimits,
)
from pydantic_ai.capabilities import Hooks, ProcessHistory, ResolveModelId
from pydantic_ai.models.function import FunctionModel

from outlast import Harness, Rules
from tests.loop.shop import Shop
from tests.loop.test_threads import refusal, said
from tests.scripted import Script, call, run

SKILLS = [
    {"name": "refunds", "summary": "How to refund.", "body": "Twice is too often."},
    {"name": "tone", "summary": "How to write.", "body": "Briefly."},
]


def offered(script):
    return {tool.name: tool.description for tool in script.infos[-1].function_tools}


def test_a_runs_usage_limits_replace_the_whole_value_and_cannot_widen_it(deploy):
    shop = Shop(*(call("lookup", order=order) for order in "ABCD"))
    deployment = deploy(shop.agent(), usage_limits=UsageLimits(request_limit=4, tool_calls_limit=3))
    deployment.crash_next("model")
    done = run(deployment, usage_limits=UsageLimits(request_limit=2, tool_calls_limit=3))

    assert (done.stop, done.usage.requests, run(deployment).usage.requests) == ("usage_limit", 2, 4)
    with pytest.raises(Exception, match="`tool_calls_limit` is 3"):
        run(deployment, usage_limits={"request_limit": 2})


@pytest.mark.parametrize(("retries", "attempts"), [(None, 2), (3, 4), ({"tools": 2, "output": 9}, 3)])
def test_tool_retries_are_counted_across_lost_workers(deploy, retries, attempts):
    script = Script(*(call("flaky", n=n) for n in range(9)))
    agent = script.agent(retries=retries)

    @agent.tool_plain
    def flaky(n: int) -> None:
        raise ModelRetry("Again.")

    deployment = deploy(agent)
    deployment.crash_next("tool")
    done = run(deployment)

    assert (done.failure.code, done.usage.requests) == ("tool_retries_exhausted", attempts)


@pytest.mark.parametrize(
    ("default", "choice", "shown"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_toolset_instructions_can_be_dropped_and_nothing_else(deploy, default, choice, shown):
    script, toolset = Script(), FunctionToolset([lambda: None], instructions="Use sparingly.")
    agent = script.agent(instructions="Help.", toolsets=[toolset])
    run(deploy(agent, toolset_instructions=default), toolset_instructions=choice)

    assert (script.infos[0].instructions, len(offered(script))) == ("Help.\n\nUse sparingly." if shown else "Help.", 1)


def test_a_model_name_goes_to_a_resolver_that_has_the_steps_deps(deploy):
    script = Script()

    def resolve(ctx, name):
        return {"acme": FunctionModel(script.respond), "odd": "not a model"}[ctx.deps]

    agent = Agent("house-model", name="support", capabilities=[ResolveModelId(resolve)], defer_model_check=True)
    deployment = deploy(agent, deps=lambda run: run.tenant)

    assert run(deployment, tenant="acme").output == "done"
    assert [run(deployment, tenant=tenant).failure.code for tenant in ("odd", "unknown")] == ["agent_error"] * 2


def test_a_request_omits_stray_and_repeated_results(deploy):
    def spoil(messages):
        if len(messages) < 5:
            return messages
        old, new = messages[2].parts[0], messages[4].parts[0]
        return [*messages[:4], ModelRequest([old, new, ToolReturnPart("lookup", "again", new.tool_call_id)])]

    shop = Shop(call("lookup", order="A"), call("lookup", order="B"))
    run(deploy(shop.agent(capabilities=[ProcessHistory(spoil)])))

    assert [result.content for result in shop.results] == ["order A", "order B"]


@pytest.mark.parametrize(("output", "end"), [([2], ([2], None)), ("two", (None, "plugin_result_invalid"))])
def test_a_replaced_result_must_fit_the_output_type(deploy, output, end):
    def replace_output(ctx, *, result):
        result.output = output
        return result

    agent = Script(call("final_result", response=[1])).agent(
        output_type=list[int], capabilities=[Hooks(after_run=replace_output)]
    )
    done = run(deploy(agent))

    assert (done.output, done.failure and done.failure.code) == end


def test_rewritten_input_is_recorded_and_not_rewritten_after_a_crash(deploy):
    rewrites = []

    def rewrite(ctx, *, node):
        if hasattr(node, "user_prompt"):
            rewrites.append(1)
            node.user_prompt = f"{node.user_prompt} #{len(rewrites)}"
        return node

    shop = Shop(call("lookup"))
    deployment = deploy(shop.agent(capabilities=[Hooks(before_node_run=rewrite)]))
    deployment.crash_next("tool")
    run(deployment)

    assert [said(request)[0] for request in shop.requests] == ["hello #1"] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_deps_that_yield_are_opened_and_closed_in_every_step(deploy, sql, is_async):
    log = []

    def plain(run):
        log.append("open")
        try:
            yield "a secret"
        finally:
            log.append("close")
        if run.session == "leaks":
            raise OSError("could not close")

    async def asynchronous(run):
        for deps in plain(run):
            yield deps

    deployment = deploy(Shop(call("lookup")).agent(), deps=asynchronous if is_async else plain)
    deployment.crash_next("tool")
    done = run(deployment)

    assert (done.output, log) == ("done", ["open", "close"] * 4)
    assert "a secret" not in str(deployment.client.export_state(done.run_id))
    assert run(deployment, session="leaks").failure.message == "OSError: could not close"


def test_an_input_factorys_value_is_recorded_before_any_model_call(deploy):
    made, script = (
        [],
        Script(lambda _: deployment.crash_next("model") or "done" if len(script.requests) == 1 else "done"),
    )

    def make(run, deps):
        made.append((run.run_id, deps))
        return [f"report {len(made)}", BinaryContent(b"\xff", media_type="image/png")]

    deployment = deploy(script.agent(), deps=lambda run: "deps", input_factory=make)
    done = run(deployment, None)
    run(deployment, "given")

    assert made == [(done.run_id, "deps")]
    inputs = [request[0].parts[0].content for request in script.requests]
    assert [(input[0], input[1].data) for input in inputs[:2]] == [("report 1", b"\xff")] * 2
    assert inputs[2] == "given"


def test_a_run_with_nothing_to_start_from_is_refused_and_an_empty_made_input_fails(outlast_deploy):
    harness = Harness()
    harness.add(Script().agent())
    harness.add(Script().agent("empty"), input_factory=lambda run, deps: "")
    deployment = outlast_deploy(harness)

    assert refusal(deployment.client.start, "support") == (422, "invalid_request")
    assert run(deployment, None, "empty").failure.code == "invalid_input"


def test_a_runs_metadata_reaches_every_step(deploy):
    script = Script(call("peek"))
    agent = script.agent(metadata={"team": "a"})

    @agent.tool
    def peek(ctx: RunContext) -> dict:
        return ctx.metadata

    run(deploy(agent), metadata={"ticket": 7})

    assert script.results[0].content == {"team": "a", "ticket": 7}


def test_a_state_starts_a_run_on_the_same_thread_in_which_no_old_call_runs(deploy):
    shop = Shop([call("lookup"), call("refund", amount=1)])
    deployment = deploy(shop.agent(), policy=Rules(write="ask"), allow_history=True)
    client, waiting = deployment.client, run(deployment, "a")
    client.steer(waiting.run_id, "b", "steer-1")
    state = client.export_state(waiting.run_id)

    assert refusal(client.start, "support", state=state) == (409, "thread_busy")
    client.cancel(waiting.run_id)
    deployment.crash_next("model")
    done = run(deployment, None, state=state)
    elsewhere = run(deployment, "c", state=state, tenant="other")

    assert (state["version"], state["input_ids"], done.output) == (1, ["steer-1"], "done")
    assert done.thread_id == elsewhere.thread_id == waiting.thread_id
    assert ([result.outcome for result in shop.results], shop.ran) == (["success", "skipped"], [("lookup", "A")])
    assert refusal(client.start, "support", state=state | {"version": 2}) == (422, "invalid_request")


def test_new_messages_are_this_runs_part_and_each_event_names_its_run(deploy):
    deployment = deploy(Script().agent())
    second = run(deployment, "b", thread_id=run(deployment, "a").thread_id)
    client = deployment.client

    assert client.messages(second.run_id, new=True) == client.messages(second.run_id)[2:]
    assert {(e.run_id, e.thread_id) for e in client.stream(second.run_id)} == {(second.run_id, second.thread_id)}


def test_a_run_replaces_the_client_tools_only_if_the_agent_allows_it(outlast_deploy):
    script, harness = Script(call("paint")), Harness()
    for name, allowed in (("support", True), ("fixed", False)):
        agent = script.agent(
            name, toolsets=[ExternalToolset([ToolDefinition(name="open"), ToolDefinition(name="paint")])]
        )
        harness.add(agent, allow_run_override=allowed)
    deployment = outlast_deploy(harness)
    client, toolsets = deployment.client, [[{"name": "paint", "description": "Theirs."}]]
    deployment.crash_next("tool")

    assert run(deployment, client_toolsets=toolsets).deferred[0].tool == "paint"
    assert offered(script) == {"paint": "Theirs."}
    assert (run(deployment, client_toolsets=[]).output, offered(script)) == ("done", {})
    assert refusal(client.start, "fixed", "a", client_toolsets=[]) == (422, "not_allowed")
    for wrong in (
        [[]] * 33,
        toolsets * 2,
        [[{"name": str(n)} for n in range(129)]],
        [[{"name": "x" * 257}]],
        [[{"name": "x", "description": "x" * 16_385}]],
        [[{"name": "x", "parameters_json_schema": {"type": "array"}}]],
        [[{"name": "x", "parameters_json_schema": {"type": "object", "title": "x" * 65_536}}]],
        [[{"name": "x", "metadata": {"x": "x" * 16_384}}]],
    ):
        assert refusal(client.start, "support", "a", client_toolsets=wrong) == (422, "invalid_request")


def test_guidance_replaces_the_descriptions_of_the_apps_tools_only(deploy):
    shop = Shop()
    guidance = {"lookup": "Profile's.", "refund": "Profile's.", "load_skill": "Ignored."}
    deployment = deploy(shop.agent(), guidance=guidance, skills=SKILLS, allow_system=True)
    run(deployment, guidance={"refund": "Task's."})

    assert [offered(shop)[name][:10] for name in guidance] == ["Profile's.", "Task's.", "Read the w"]


def test_skills_are_listed_selected_and_read_through_a_crash(deploy):
    script = Script([call("load_skill", name="refunds"), call("load_skill", name="tone")])
    agent = script.agent()
    agent.tool_plain(name="load_skill")(lambda name: "the app's own")
    deployment = deploy(agent, skills=SKILLS, read_only=True)
    deployment.crash_next("tool")
    run(deployment, skills=["refunds"])

    assert script.infos[-1].instructions.splitlines()[::2] == ["## Skills", "- refunds: How to refund."]
    assert [result.content for result in script.results] == [
        "Twice is too often.",
        "There is no such skill. There are: refunds.",
    ]
    run(deployment, skills=[])
    assert (script.infos[-1].instructions, offered(script)) == (None, {})
    assert refusal(deployment.client.start, "support", "a", skills=["other"]) == (422, "unknown_skill")


@pytest.mark.parametrize(
    "skills",
    [
        SKILLS * 2,
        [SKILLS[0] | {"name": f"s{n}"} for n in range(33)],
        *(
            [SKILLS[0] | wrong]
            for wrong in ({"name": "A b"}, {"summary": "a\n"}, {"summary": ""}, {"body": "é" * 16_385})
        ),
    ],
)
def test_a_skill_past_its_limits_is_refused_when_it_is_added(skills):
    with pytest.raises(ValueError, match="skills"):
        Harness().add(Script().agent(), skills=skills)
