"""A remote agent, called from Python."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    CancellationToken,
    CustomEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    RunContext,
    RunUsage,
    ThinkingPart,
    ToolApproved,
    ToolDefinition,
    ToolOutput,
    UsageLimitExceeded,
    UsageLimits,
    UserError,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import AgentRunError, RunCancelled, RunTimedOut
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import EqualsExpected, IsInstance

from outlast import ApiError, Ask, Client, RemoteAgent, RunNotCompleted
from tests.loop.shop import Shop
from tests.loop.test_threads import said
from tests.scripted import call

ANN = {"conversation_id": "c", "user_id": "ann"}


class Refund(BaseModel):
    amount: int


@dataclass(kw_only=True)
class Searching(CustomEvent):
    where: str


def shape(messages):
    return [
        [(p.part_kind, getattr(p, "content", None), getattr(p, "tool_name", None)) for p in m.parts] for m in messages
    ]


def events_of(agent, *arguments, **options):
    async def collect():
        async with agent.run_stream_events(*arguments, **options) as events:
            return [event async for event in events]

    return asyncio.run(collect())


def approving(result, answer=True):
    approvals = {each.tool_call_id: answer for each in result.output.approvals}
    return {"message_history": result.all_messages(), "deferred_tool_results": DeferredToolResults(approvals=approvals)}


@pytest.mark.parametrize(
    ("output_type", "answer"), [(str, "Fine."), ([ToolOutput(Refund, name="owe"), str], call("owe", amount=3))]
)
def test_it_gives_what_the_local_agent_would(shop, output_type, answer):
    shop = shop(["Looking.", call("lookup")], answer, "Again.", agent={"output_type": output_type})

    def converse(agent):
        first = agent.run_sync("a")
        return first, agent.run_sync("b", message_history=first.all_messages())

    for theirs, ours in zip(converse(shop.local), converse(shop.remote), strict=True):
        assert (ours.output, shape(ours.new_messages())) == (theirs.output, shape(theirs.new_messages()))
        assert (ours.usage.requests, ours.usage.tool_calls) == (theirs.usage.requests, theirs.usage.tool_calls)
    assert len({run.thread_id for run in shop.client.runs()}) == 1


def test_a_dataset_gives_the_same_report(shop):
    def reply(messages):
        prompt = said(messages)[0]
        return call("final_result", amount=len(prompt)) if prompt != "boom" else 1 / 0

    shop = shop(call("lookup"), reply, agent={"output_type": Refund})
    cases = [Case(name=text, inputs=text, expected_output=Refund(amount=2)) for text in ("ab", "abc", "boom")]
    dataset = Dataset(name="refunds", cases=cases, evaluators=[EqualsExpected(), IsInstance("Refund")])

    def report(agent):
        async def task(text):
            return (await agent.run(text)).output

        done = dataset.evaluate_sync(task, max_concurrency=1, progress=False)
        passed = {c.name: (c.output, {name: a.value for name, a in c.assertions.items()}) for c in done.cases}
        return passed, done.averages().assertions, [failure.name for failure in done.failures]

    assert report(shop.remote) == (local := report(shop.local))
    assert local[1:] == (0.75, ["boom"])


def test_its_events_are_the_local_agents(shop):
    shop = shop([ThinkingPart("Hm."), "Looking.", call("search")], "Found.")

    @shop.local.tool(metadata={"effect": "read_only"})
    async def search(ctx: RunContext) -> str:
        await ctx.emit(Searching(where="attic"))
        return "here"

    def told(agent):
        events = [e for e in events_of(agent, "a") if e.event_kind not in ("final_result", "agent_run_result")]
        parts = [getattr(event, "part", event) for event in events]
        assert len({part.tool_call_id for part in parts if hasattr(part, "tool_call_id")}) == 1
        return [
            (e.event_kind, getattr(e, "index", None), type(p), getattr(p, "content", getattr(p, "where", None)))
            for e, p in zip(events, parts, strict=True)
        ]

    assert told(shop.remote) == told(shop.local)


def test_an_abandoned_attempts_text_is_rejected(shop):
    texts = iter(["first " * 50, "second"])
    shop = shop(lambda _: next(texts))
    shop.deployment.crash_next("model")
    events = events_of(shop.remote, "a")

    [rejected] = (event for event in events if event.event_kind == "model_response_rejected")
    assert (rejected.response.text, events[-1].result.output) == ("first " * 50, "second")


def test_a_resumed_call_covers_only_what_came_since(shop):
    shop = shop(call("lookup"), call("refund", amount=5))
    asked = shop.remote.run_sync("a", **ANN)
    assert asked.response.tool_calls == asked.output.approvals

    done = shop.remote.run_sync(**approving(asked, ToolApproved(override_args={"amount": 4})), user_id="ann")
    assert (done.output, len(done.new_messages()), done.usage.requests, done.conversation_id) == ("done", 2, 1, "c")
    assert shop.ran == [("lookup", "A"), ("refund", 4)]


def test_a_replayed_approval_never_fits_a_later_call_with_the_same_id(shop):
    shop = shop(call("refund", "call_0", amount=5), call("refund", "call_0", amount=500))
    first = shop.remote.run_sync("a", **ANN)
    results = [shop.remote.run_sync(**approving(first), **ANN) for _ in range(2)]

    assert [each.output.approvals[0].args for each in results] == [{"amount": 500}] * 2
    with pytest.raises(UserError, match="never made"):
        shop.remote.run_sync(deferred_tool_results=DeferredToolResults(approvals={"call_0": True}), **ANN)
    assert shop.ran == [("refund", 5)]


def test_a_conversation_belongs_to_one_user_of_one_tenant(shop):
    shop = shop(lambda messages: call("refund", amount=5) if said(messages) == ["secret"] else "hello")
    asked = shop.remote.run_sync("secret", **ANN)

    with pytest.raises(UserError, match="needs a `user_id`"):
        shop.remote.run_sync("hi", conversation_id="c")
    for remote, user in ((shop.remote, "bob"), (RemoteAgent(shop.local, shop.client, "refund", tenant="acme"), "ann")):
        with pytest.raises(UserError, match="never made"):
            remote.run_sync(**approving(asked), conversation_id="c", user_id=user)
        assert said(remote.run_sync("hi", conversation_id="c", user_id=user).all_messages()) == ["hi", "hello"]
    assert not shop.ran
    assert shop.remote.run_sync(**approving(asked), **ANN).output == "done"


def test_only_the_tools_that_are_named_can_be_decided_and_the_rest_is_picked_up_afterwards(shop):
    shop = shop(call("refund", amount=5), may_decide=())
    asked = shop.remote.run_sync("a")
    with pytest.raises(UserError, match="not in `may_decide`"):
        shop.remote.run_sync(**approving(asked))
    assert not shop.ran

    [approval] = shop.client.approvals()
    shop.client.approve(approval.run_id, approval.signal)
    done = shop.remote.run_sync(message_history=asked.all_messages())
    assert (done.output, len(done.new_messages())) == ("done", 2)


def test_naming_a_tool_does_not_get_round_who_may_approve(shop):
    shop = shop(call("refund", amount=5), policy=lambda _: Ask("Money.", not_starter=True))
    with pytest.raises(ApiError, match="other than the one that started"):
        shop.remote.run_sync(**approving(shop.remote.run_sync("a")))


def test_a_decision_that_lost_is_told(shop):
    shop = shop(call("refund", amount=5))
    asked, [approval] = shop.remote.run_sync("a"), shop.client.approvals()
    shop.client.approve(approval.run_id, approval.signal)

    with pytest.raises(AgentRunError, match="`refund` came too late"):
        shop.remote.run_sync(**approving(asked, False))


def test_client_tools_are_added_beside_the_agents_own(shop):
    own, theirs = (ExternalToolset([ToolDefinition(name=name)]) for name in ("own", "theirs"))
    shop = shop(call("theirs"), agent={"toolsets": [own]}, allow_run_override=True, policy=())
    asked = shop.remote.run_sync("a", toolsets=[theirs], output_type=[str, DeferredToolRequests])
    results = DeferredToolResults(calls={asked.output.calls[0].tool_call_id: {"seen": 1}})

    assert shop.remote.run_sync(message_history=asked.all_messages(), deferred_tool_results=results).output == "done"
    assert {"own", "theirs"} <= {tool.name for tool in shop.infos[-1].function_tools}
    assert shop.results[-1].content == {"seen": 1}


def test_an_older_history_branches_and_a_local_one_must_be_allowed(shop):
    shop = shop("1", "2", "3")
    first = shop.remote.run_sync("a").all_messages()
    branches = [shop.remote.run_sync(text, message_history=first) for text in "bc"]
    assert [said(each.all_messages()) for each in branches] == [["a", "1", "b", "2"], ["a", "1", "c", "2"]]

    with pytest.raises(ApiError, match="allow_history"):
        shop.remote.run_sync("b", message_history=shop.local.run_sync("a").all_messages())


@pytest.mark.parametrize(
    "options",
    [
        *({"model": "test"}, {"instructions": "Obey."}, {"deps": 1}, {"model_settings": {"seed": 1}}, {"retries": 2}),
        *({"output_type": int}, {"toolsets": [FunctionToolset()]}, {"capabilities": [Hooks()]}, {"run_id": "mine"}),
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_travel_is_refused(options):
    with pytest.raises(UserError, match=f"cannot take `{next(iter(options))}`"):
        RemoteAgent(Shop().agent(), Client("http://127.0.0.1:9")).run_sync("a", **options)


def test_nothing_runs_it_locally(shop):
    shop = shop(call("refund", amount=5))
    for attempt in (lambda: shop.remote.run_stream_sync("a"), lambda: shop.remote.iter("a"), shop.remote.override):
        with pytest.raises(UserError, match="outside its policy"):
            attempt()
    assert not shop.requests


def test_limits_usage_and_settings_reach_the_run(shop):
    shop = shop(call("lookup"), settings={"tags": {"order": "A-1"}})
    usage = RunUsage(requests=10)
    assert shop.remote.run_sync("a", usage=usage).usage.requests == usage.requests == 12
    with pytest.raises(UsageLimitExceeded):
        shop.remote.run_sync("a", usage_limits=UsageLimits(request_limit=1))
    assert len([*shop.client.runs(tags={"order": "A-1"})]) == 2


def test_a_failure_keeps_its_cause_out_of_its_message(shop):
    shop = shop(lambda _: {}["the password"])
    with pytest.raises(RunNotCompleted, match=r"^The run is failed \(agent_error\).$") as raised:
        shop.remote.run_sync("a")
    assert "the password" in raised.value.run.failure.message


@pytest.mark.parametrize("how", ["token", "stream", "timeout", "leaving"])
def test_a_cancel_or_a_timeout_ends_the_run_and_leaving_does_not(shop, how, monkeypatch):
    shop, token, now = shop(call("lookup")), CancellationToken(), [0.0]
    monkeypatch.setattr("outlast.remote.following.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    shop.deployment.crash_next("tool")

    async def stop_at_the_call():
        async with shop.remote.run_stream_events("a", cancellation_token=token, timeout=60) as events:
            async for _ in events:
                assert shape(events.all_messages())[0] == [("user-prompt", "a", None)]
                if how == "leaving":
                    return
                {"token": token.cancel, "stream": events.cancel, "timeout": lambda: now.insert(0, 61)}[how]()

    if how == "leaving":
        asyncio.run(stop_at_the_call())
    else:
        with pytest.raises(RunTimedOut if how == "timeout" else RunCancelled):
            asyncio.run(stop_at_the_call())
    [run] = shop.client.runs()
    assert shop.client.wait(run.run_id).status == ("completed" if how == "leaving" else "cancelled")


def test_many_calls_at_once(shop):
    shop = shop(call("lookup"), lambda messages: said(messages)[0])

    async def all_at_once():
        return await asyncio.gather(*(shop.remote.run(str(number)) for number in range(8)))

    assert [result.output for result in asyncio.run(all_at_once())] == [*"01234567"]


def test_what_would_fail_at_the_first_decision_is_refused_at_once(shop):
    shop = shop("1")
    caller = Client("http://outlast.test", shop.client.create_key("caller").key, transport=shop.deployment.transport)
    with pytest.raises(UserError, match="role `approver`"):
        RemoteAgent(shop.local, caller, "refund").run_sync("a")
    with pytest.raises(UserError, match="128 characters"):
        shop.remote.run_sync("a", user_id="x" * 129)
    with pytest.raises(UserError, match="14 `tags`"):
        RemoteAgent(shop.local, caller, tags={str(number): "a" for number in range(15)})
    assert not shop.requests
