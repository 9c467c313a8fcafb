"""What a step changes on the deps lasts, or is told."""

import logging
import sqlite3
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

import httpx2
import pytest
from pydantic import BaseModel
from pydantic_ai.ui import StateDeps

from outlast import Carried, sleep
from tests.durable.conftest import events
from tests.scripted import Script, call, run, stored_results

pytestmark = pytest.mark.filterwarnings("error:A step changed")


class Basket(BaseModel):
    items: list[str] = []


class Account:
    def __init__(self):
        self.frozen = False


@dataclass
class Deps:
    basket: Annotated[Basket, Carried] = field(default_factory=Basket)
    handle: "Annotated[object, Carried]" = None
    account: Account = field(default_factory=Account)
    shared: object = None
    _token: str = ""

    @cached_property
    def region(self):
        return "eu"


def agent_that(change, *calls, deps_type=Deps, **metadata):
    agent = Script(*calls or [call("change"), call("change")]).agent(deps_type=deps_type)

    @agent.tool(name="change", metadata=metadata)
    async def tool(ctx):
        result = change(ctx.deps)
        if metadata.get("durable"):
            await sleep("nap", 1)
        return result

    return agent


def add_one(deps):
    basket = deps.state if isinstance(deps, StateDeps) else deps.basket
    basket.items.append("x")
    return len(basket.items)


@pytest.mark.parametrize("metadata", [{}, {"effect": "read_only"}, {"durable": True}])
@pytest.mark.parametrize(("deps_type", "make"), [(Deps, Deps), (StateDeps[Basket], lambda: StateDeps(Basket()))])
def test_a_carried_change_counts_once_whatever_comes_between(deploy, metadata, deps_type, make):
    agent = agent_that(add_one, [call("change"), call("change")], call("change"), deps_type=deps_type, **metadata)
    deployment = deploy(agent, deps=lambda info: make(), settings={"strict_deps": True})
    deployment.crash_next("tool")

    assert [each["content"] for each in stored_results(deployment, run(deployment))] == [1, 2, 3]


def test_a_fork_has_what_its_source_carried(deploy):
    deployment = deploy(agent_that(add_one, call("change")), deps=lambda info: Deps())
    fork = deployment.client.wait(deployment.client.fork(run(deployment).run_id, turn=0).run_id)
    assert stored_results(deployment, fork)[0]["content"] == 2


@pytest.mark.filterwarnings("default:A step changed")
@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda deps: setattr(deps.account, "frozen", True), "`account`"),
        (lambda deps: setattr(deps, "added", 1), "`added`"),
        (lambda deps: setattr(deps, "handle", threading.Lock()), "`handle` is marked, but cannot be stored"),
    ],
)
def test_any_other_change_is_told_once(deploy, caplog, change, says):
    deployment = deploy(agent_that(change), deps=lambda info: Deps())
    with pytest.warns(RuntimeWarning, match="Carried"):
        done = run(deployment)

    [told] = events(deployment, done, "deps_changed")
    assert (done.status, says in told.reason, "deps was lost" in caplog.text) == ("completed", True, True)


def test_under_strict_deps_it_fails_the_run_once_the_call_is_recorded(deploy):
    agent = agent_that(lambda deps: deps.update(frozen=True) or "screened", deps_type=dict)
    deployment = deploy(agent, deps=lambda info: {}, settings={"strict_deps": True})
    failed = run(deployment)

    assert (failed.failure.code, "`frozen`" in failed.failure.message) == ("deps_changed", True)
    assert [each["content"] for each in stored_results(deployment, failed)] == ["screened"]


SHARED = []


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: SHARED, lambda deps: deps.shared.append(1)),
        (lambda: None, lambda deps: setattr(deps, "_token", "fetched")),
        (lambda: [*range(10_000)], lambda deps: None),
        (lambda: None, lambda deps: deps.region),
        (lambda: defaultdict(list), lambda deps: deps.shared["new"]),
        (threading.Lock, lambda deps: deps.shared.acquire()),
        (lambda: logging.getLogger("theirs"), lambda deps: deps.shared.setLevel(5)),
        (lambda: sqlite3.connect(":memory:"), lambda deps: deps.shared.execute("CREATE TABLE t (a)").close()),
        (
            lambda: httpx2.Client(
                transport=httpx2.MockTransport(lambda _: httpx2.Response(200, headers={"set-cookie": "a=b"}))
            ),
            lambda deps: deps.shared.get("http://shop.test").status_code,
        ),
    ],
)
def test_what_loses_nothing_raises_no_alarm(deploy, make, use):
    deployment = deploy(agent_that(use), deps=lambda info: Deps(shared=make()), settings={"strict_deps": True})
    done = run(deployment)
    assert (done.status, {each["outcome"] for each in stored_results(deployment, done)}) == ("completed", {"success"})


def test_a_change_that_the_factory_saves_as_it_closes_is_not_lost(deploy):
    stored = {"frozen": False}

    def unit_of_work(info):
        yield (deps := dict(stored))
        stored.update(deps)

    agent = agent_that(lambda deps: deps.update(frozen=True), deps_type=dict)
    assert run(deploy(agent, deps=unit_of_work, settings={"strict_deps": True})).status == "completed"


@pytest.mark.parametrize("deps_type", [Deps, Deps | None])
def test_another_bug_is_the_calls_result_even_with_no_deps(deploy, deps_type):
    def buggy(_):
        return {}.get("key").upper()

    assert run(deploy(agent_that(buggy, deps_type=deps_type))).status == "completed"


def test_a_tool_that_trips_over_deps_that_were_never_given_fails_the_run(deploy):
    agent = agent_that(lambda deps: deps.account)
    deployment = deploy(agent)
    failed = run(deployment)
    assert "Pass `deps=`" in failed.failure.message

    deployment._harness._definitions.clear()
    deployment._harness.add(agent, deps=lambda info: Deps(account="found"))
    deployment.redeploy(deployment._harness)
    retried = deployment.client.wait(deployment.client.retry(failed.run_id).run_id)
    assert stored_results(deployment, retried)[0]["content"] == "found"
