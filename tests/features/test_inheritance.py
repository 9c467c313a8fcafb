"""What a run that is made from another inherits, and what erasure and reset reach."""

import pytest
from pydantic_ai import Agent, BinaryContent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool, WebSearchTool

from outlast import ApiError, Harness, Rules
from tests.agents.bot import AGENT, SCOPE, Bot, fail, remember, step_until, tell
from tests.api.test_access import client_with
from tests.loop.test_retries import refusal
from tests.scripted import Script, call, run

DELEGATE = call("delegate", agent="helper", task="work")
PEERS = {"mandate": {"peers": ["helper"]}}


@pytest.fixture
def pair(outlast_deploy):
    def deploy(bot, helper=None, settings=None, **profile):
        harness = Harness(**settings or {})
        harness.add(bot.agent(), **PEERS | profile)
        harness.add(helper or bot.agent("helper"))
        return outlast_deploy(harness)

    return deploy


def forked(deployment, source, *arguments, **settings):
    return deployment.client.wait(deployment.client.fork(source.run_id, *arguments, **settings).run_id)


def probed(deployment, source):
    return deployment.client.wait(deployment.client.probe(source.run_id, {}).run_id)


@pytest.mark.parametrize(
    "above", [{"policy": Rules(write="deny")}, {"flow_rules": [{"labels": ["effect:write"], "action": "deny"}]}]
)
def test_a_fork_of_a_child_stays_under_what_bound_the_child(pair, above):
    bot = Bot(hello=[DELEGATE], work=[call("refund", amount=1)])
    deployment = pair(bot, mesh="desk", budget_tokens=50_000, **above)
    fork = forked(deployment, run(deployment).delegations[0], turn=0)

    assert (bot.ran, fork.mesh, next(deployment.client.events(fork.run_id)).limits["budget_tokens"]) == (
        [],
        "desk",
        50_000,
    )


def test_a_child_cannot_be_forked_before_it_has_what_binds_it(pair):
    deployment = pair(Bot(hello=[DELEGATE]), policy=Rules(write="deny"))
    client = deployment.client
    client.start("support", "hello")
    step_until(deployment, lambda: [*client.runs(kind="helper")])

    with pytest.raises(ApiError, match="nothing to fork"):
        client.fork(next(client.runs()).run_id, "work")


def test_a_fork_that_is_cancelled_before_it_begins_passes_on_what_it_inherited(pair):
    deployment = pair(Bot(hello=[DELEGATE]), mesh="desk")
    client = deployment.client
    [child] = run(deployment, flow_labels=["private_data"]).delegations
    cancelled = client.cancel(client.fork(child.run_id, "go on").run_id)
    fork, later = forked(deployment, cancelled, "hi"), run(deployment, "hi", "helper", thread_id=cancelled.thread_id)

    assert fork.mesh == "desk"
    for labels in (fork.flow_labels, later.flow_labels, client.export_state(cancelled.run_id)["flow_labels"]):
        assert "private_data" in labels


@pytest.mark.parametrize(("source", "ran"), [({"read_only": True}, 1), ({"mandate": {"read_only": True}}, 0)])
def test_a_retry_can_lift_read_only_but_not_a_mandates(deploy, source, ran):
    bot = Bot(hello=[fail])
    deployment = deploy(bot.agent())
    failed, bot.replies = run(deployment, **source), {"hello": [call("refund", amount=1)]}
    deployment.client.wait(deployment.client.retry(failed.run_id, read_only=False).run_id)

    assert len(bot.ran) == ran


def test_a_fork_keeps_its_sources_bounds_unless_others_are_named(deploy):
    deployment = deploy(Bot(hello=[call("lookup")]).agent())
    source = run(deployment, max_steps=0)

    assert [forked(deployment, source, turn=0, **named).stop for named in ({}, {"max_steps": 1})] == [
        "steps_exhausted",
        "completed",
    ]


def test_a_fork_has_the_delegations_that_its_source_began_with_and_not_its_overlays_model(pair):
    trial = Bot(hello=[DELEGATE, "from the trial"])
    mandate, models = {"peers": ["helper"], "max_delegations": 1}, {"models": {"trial": trial.agent().model}}
    deployment = pair(Bot(hello=[DELEGATE]), settings=models, mandate=mandate)
    client = deployment.client
    client.set_policy("support", "refine", ceilings={"models": ["default", "trial"]})
    client.activate("support", client.store_overlay("support", {"model": "trial"}).version, expected_active=None)
    source = run(deployment)
    client.rollback("support")
    fork = forked(deployment, source, turn=0)

    assert (source.output, fork.output, fork.delegations[0].stop) == ("from the trial", "re: hello", "completed")


@pytest.mark.parametrize("how", ["plain", "read_only", "evaluated", "mandate", "delegate"])
def test_a_tool_that_the_provider_runs_is_withheld_where_a_call_would_not_be_allowed(pair, how):
    bot, tools = Bot(hello=[DELEGATE]), [WebSearchTool(), MCPServerTool(id="shop", url="x-openai-connector:shop")]
    inner = Bot()
    helper = inner.agent("helper", capabilities=[*map(NativeTool, tools)])
    deployment = pair(bot, helper, policy=Rules(external="ask"))
    settings = {"read_only": {"read_only": True}, "mandate": {"mandate": {"tools": ["web_search"]}}}.get(how, {})
    done = run(deployment, kind="support" if how == "delegate" else "helper", **settings)
    if how == "evaluated":
        deployment.client.wait(deployment.client.evaluate(done.run_id).run_id)

    offered = [tool.unique_id for tool in inner.infos[-1].model_request_parameters.native_tools]
    assert offered == ["web_search", "mcp_server:shop"][: 2 if how == "plain" else 1]


def test_an_evaluation_gives_an_output_functions_recorded_result(deploy):
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Refunded."

    refunds, deployment = [], deploy(Script(call("final_result", amount=4)).agent(output_type=refund))
    job = deployment.client.wait(deployment.client.evaluate(run(deployment).run_id).run_id)

    assert (refunds, job.output["evaluations"][0]["output"]) == ([4], "Refunded.")


def test_an_evaluation_counts_the_tokens_of_a_batch_and_can_begin_from_a_failure(pair):
    deployment = pair(
        Bot(hello=[[DELEGATE, call("delegate", agent="helper", task="more")]], bad=[fail]), parallel_children=2
    )
    for source in (run(deployment, max_total_tokens=25), run(deployment, "bad")):
        [again] = deployment.client.wait(deployment.client.evaluate(source.run_id).run_id).output["evaluations"]
        assert (again["stop"], again["end_diverged"]) == (source.stop, False)


def test_erasing_again_erases_the_copies_that_the_report_listed(deploy, sql):
    deployment = deploy(Bot().agent(), response_cache=True)
    client, source = deployment.client, run(deployment, "secret")
    hit, probe = run(deployment, "secret"), probed(deployment, source)
    fork = forked(deployment, probe, "go on")
    assert client.erase_run(source.run_id).copies == sorted([hit.run_id, fork.run_id])
    forked(deployment, fork, "and on")

    assert (client.erase_run(source.run_id, copies=True).copies, [*client.runs()]) == ([], [])
    assert sql("SELECT DISTINCT run_id FROM outlast.ledger") == [("erased",)]


def test_a_tools_labels_follow_its_text_out_of_a_run_with_no_rules(deploy):
    agent = Bot(hello=[call("read"), remember("it said so")]).agent()
    agent.tool_plain(name="read", metadata={"labels": ["untrusted_input"]})(lambda: "text")
    deployment = deploy(agent, memory=True)
    run(deployment, memory_scope="team")

    assert "untrusted_input" in run(deployment, "hi", memory_scope="team").flow_labels


@pytest.mark.parametrize("chain", ["probe probe fork", "hit fork", "fork child hit"])
def test_a_copy_is_found_once_the_run_between_has_been_erased(outlast_deploy, chain):
    harness = Harness()
    harness.add(Bot(go=[DELEGATE]).agent(), response_cache=True, **PEERS)
    harness.add(Bot().agent("helper"), response_cache=True)
    deployment = outlast_deploy(harness)
    client, source = deployment.client, run(deployment, "secret")
    if chain == "probe probe fork":
        between = probed(deployment, source)
        copy = forked(deployment, probed(deployment, between), "and on")
    elif chain == "hit fork":
        copy = forked(deployment, between := run(deployment, "secret"), "and on")
    else:
        between, copy = forked(deployment, source, "go"), run(deployment, "work", "helper")
    client.erase_run(between.run_id)

    assert client.erase_run(source.run_id).copies == [copy.run_id]


def test_a_probe_is_found_once_the_fork_that_it_read_has_passed_its_retention(deploy):
    deployment = deploy(Bot().agent())
    client = deployment.client
    tell(deployment, "secret")
    fork = forked(deployment, next(client.runs()), "go on")
    client.set_limits(retention_days=2)
    deployment.advance(24 * 3600)
    probe = probed(deployment, fork)
    deployment.advance(25 * 3600)

    assert client.erase_agent(AGENT).copies == [probe.run_id]


def test_erasing_an_agent_counts_what_has_read_its_ended_ops_as_gone(deploy, sql):
    deployment = deploy(Bot().agent())
    client = deployment.client
    tell(deployment, "secret")
    [op] = client.runs()
    fork = forked(deployment, probed(deployment, op), "go on")

    assert client.erase_agent(AGENT).copies == [fork.run_id]
    assert sql("SELECT DISTINCT run_id FROM outlast.ledger ORDER BY 1") == [("erased",), (fork.run_id,)]


@pytest.mark.parametrize("earlier", [["note"], []])
@pytest.mark.parametrize("when", ["running", "ended"])
@pytest.mark.parametrize("how", ["reset", "forget"])
def test_an_op_from_before_a_reset_leaves_no_episode_after_it(deploy, earlier, when, how):
    bot = Bot(note=[remember("tea")])
    deployment = deploy(bot.agent(), memory=True, episodes=True)
    client = deployment.client
    for input in earlier:
        tell(deployment, input)
    client.send(AGENT, "go")
    step_until(
        deployment, lambda: "go" in bot.heard if when == "running" else client.agent(AGENT).last_answer == "re: go"
    )
    client.control(AGENT, "reset_memory") if how == "reset" else client.forget(SCOPE)
    deployment.drain()

    assert [*client.episodes(SCOPE)] == []


def test_an_op_that_its_mandate_makes_read_only_stores_no_episode(deploy):
    deployment = deploy(Bot().agent(), memory=True, episodes=True, mandate={"read_only": True})

    assert (tell(deployment, "hi").last_answer, [*deployment.client.episodes(SCOPE)]) == ("re: hi", [])


def test_a_budget_covers_all_of_a_runs_draws(deploy):
    deployment = deploy(Script(ModelResponse([call("none")], usage=RequestUsage(output_tokens=1000))).agent())
    run(deployment, draws=8, budget_tokens=3000, max_output_tokens=1000)

    assert 1000 <= sum(row.input_tokens + row.output_tokens for row in deployment.client.ledger()) <= 3000


def test_a_judge_keeps_to_its_share_of_the_tokens(outlast_deploy):
    async def panel(attempt):
        return {"score": len([await attempt.ask("well?") for _ in range(10)])}

    harness = Harness(models={"judge": (judge := Bot()).agent().model})
    harness.add(Bot().agent())
    harness.scorer("panel", panel, judge=True)
    client = outlast_deploy(harness).client
    client.set_policy(
        "support", "sampling", strategies=["best_of_n"], scorers={"only": ["panel"]}, judge_models=["judge"]
    )
    job = client.sample("support", "go", "best_of_n", 1, scorer={"id": "panel", "model": "judge"}, max_total_tokens=25)

    assert (client.wait(job.run_id).output["stopped"], len(judge.requests)) == ("budget_exceeded", 2)


def test_a_delegate_inherits_context_reset(pair):
    bot = Bot(hello=[DELEGATE])
    run(pair(bot, (helper := Bot()).agent("helper"), context_reset=True))

    assert "save_progress" in helper.tools


def test_a_move_that_is_forbidden_is_audited(deploy):
    deployment = deploy(Bot().agent())
    for role, tenant in (("caller", None), ("operator", "acme")):
        assert refusal(client_with(deployment, role, tenant).rollback, "support", expected_moves=0)

    entries = deployment.client.audit(action="profile_move_refused")
    assert [entry.details["code"] for entry in entries] == ["tenant_key", "role_too_low"]


@pytest.mark.parametrize("input", [None, "and then?"])
@pytest.mark.parametrize(
    ("recovery", "ran"), [("never", []), ("declared", ["lookup"]), ("always", ["lookup", "refund"])]
)
def test_tool_recovery_decides_which_unanswered_calls_of_a_history_run(deploy, recovery, ran, input):
    bot = Bot(hello=[[call("jot"), call("lookup"), call("refund", amount=1), call("email")]])
    deployment = deploy(bot.agent(), allow_history=True, tool_recovery=recovery, policy=Rules(external="deny"))
    asked, calls, results, _ = deployment.client.messages(run(deployment).run_id)
    bot.ran.clear()
    deployment.crash_next("model")
    done = run(deployment, input, history=[asked, calls, results | {"parts": results["parts"][:1]}])

    assert (done.status, [each[0] for each in bot.ran]) == ("completed", ran)
    kinds = [part.part_kind for message in bot.requests[-1][2:] for part in message.parts]
    assert kinds == ["tool-return"] * 4 + ["user-prompt"] * bool(input)


def test_a_model_is_sent_only_the_media_that_it_is_declared_to_read(deploy):
    script, files = Script(), [BinaryContent(b"1", media_type=kind) for kind in ("image/png", "audio/wav")]
    run(deploy(script.agent(), model_characteristics={"media": ["image"]}), files)

    assert [isinstance(each, str) for each in script.requests[0][0].parts[0].content] == [False, True]


@pytest.mark.parametrize(("reset", "reminders"), [(True, 1), (False, 0)])
def test_a_model_is_reminded_once_to_save_notes(deploy, reset, reminders):
    def respond(messages, info):
        sent.append(repr(messages).count("getting long"))
        parts = [call("look", page=len(sent))] if len(sent) < 4 else [TextPart("done")]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=40 * len(sent)))

    sent, agent = [], Agent(FunctionModel(respond), name="support")
    agent.tool_plain(name="look")(lambda page: "seen")
    run(deploy(agent, context_reset=reset, model_characteristics={"context_window_tokens": 100}))

    assert sent == [0, 0, reminders, reminders]
