"""What the webhook and the event bus are told."""

import json
from datetime import timedelta
from email.utils import format_datetime
from typing import get_args

import pytest
from pydantic_ai import ExternalToolset, ModelHTTPError, ToolDefinition
from standardwebhooks import Webhook
from werkzeug import Request, Response

from outlast import Harness, Rules
from outlast.local.wsgi import serving
from outlast.loop.audience import EventType
from tests.agents.bot import AGENT, Bot, fail, tell
from tests.loop.test_outages import Down
from tests.loop.test_webhooks import SECRET
from tests.mesh.team import ask, peers
from tests.scripted import call, run

ALL, DAY = get_args(EventType), timedelta(days=1)


class Listener:
    def __init__(self):
        self.posts, self.replies = [], []

    def __call__(self, request):
        Webhook(SECRET).verify(request.get_data(), dict(request.headers))
        self.posts.append((request.headers["webhook-id"], request.get_data()))
        return self.replies.pop(0) if self.replies else Response(status=204)

    @property
    def told(self):
        return [(body["type"], body["data"]) for body in (json.loads(body) for _, body in self.posts)]


@pytest.fixture
def listener():
    listener = Listener()
    with serving(Request.application(listener)) as listener.url:
        yield listener


@pytest.fixture
def announcing(outlast_deploy, listener):
    def announcing(**options):
        bot = Bot(pay=[call("refund", amount=71717)], where=[call("locate")], bug=[fail], long=[call("lookup")])
        bot.replies |= {"team": [ask()], "down": [Down(ModelHTTPError(401, "m"))]}
        harness, toolset = Harness(), ExternalToolset([ToolDefinition(name="locate")])
        harness.add(bot.agent(toolsets=[toolset]), policy=Rules(tools={"refund": "ask"}), **peers("helper"))
        harness.add(bot.agent("helper"))
        return outlast_deploy(harness, webhook_url=listener.url, webhook_secret=SECRET, **options)

    return announcing


def on_the_bus(deployment):
    return [(event["detail-type"], event["detail"]) for event in deployment.bus_events]


@pytest.mark.parametrize("chain", [False, True])
def test_each_type_reaches_both_once_and_the_bus_gets_no_text(announcing, listener, chain):
    deployment = announcing(webhook_events=ALL, event_bus="default", chain=chain)
    ids = [run(deployment, input).run_id for input in ("pay", "where", "team")]
    ids += [run(deployment, "long", max_steps=0).run_id, run(deployment, "bug", tags={"a": "1"}, tenant="t").run_id]
    ids.append(deployment.client.cancel(deployment.client.start("support", "hi").run_id).run_id)
    deployment.drain()

    for told in (listener.told, on_the_bus(deployment)):
        assert [(type, data["run_id"]) for type, data in told] == [*zip(ALL, ids, strict=False)]
        failed = {"kind": "support", "tenant": "t", "tags": {"a": "1"}, "status": "failed", "failure": "agent_error"}
        assert failed.items() <= told[4][1].items()
    assert not [text for text in ("71717", "token", "broke") if text in json.dumps(deployment.bus_events)]
    assert listener.told[1][1]["href"] == deployment.client.get(ids[1]).deferred[0].href


def test_a_parked_agent_is_told_of_once_and_so_is_each_op(announcing, listener):
    deployment = announcing(webhook_events=["agent.parked", "run.completed"])
    tell(deployment, "hi", "down")
    deployment.advance(3 * 3600)

    assert [(type, data["agent"]) for type, data in listener.told] == [
        ("run.completed", AGENT),
        ("agent.parked", AGENT),
    ]
    assert listener.told[1][1]["reason"] == "outage"


@pytest.mark.parametrize(("events", "types"), [(None, ["approval.requested"]), (["run.failed"], ["run.failed"])])
def test_the_webhook_gets_only_what_it_asks_for(announcing, listener, events, types):
    deployment = announcing(webhook_events=events)
    for input in ("pay", "bug", "hi"):
        run(deployment, input)
    assert ([type for type, _ in listener.told], deployment.bus_events) == (types, [])


@pytest.fixture(params=[("pay", "notify"), ("bug", "deliver")], ids=["approval", "end"])
def case(request, announcing):
    deployment, (input, step) = announcing(webhook_events=["approval.requested", "run.failed"]), request.param
    return deployment, step, lambda: run(deployment, input, approval_timeout=3600)


def test_every_attempt_has_one_id_and_one_body_through_a_crash_and_a_refusal(case, listener):
    deployment, step, start = case
    listener.replies = [Response(status=200), Response(status=500)]
    deployment.crash_next(step)
    start()
    deployment.advance(600)

    assert (len(listener.posts), len({*listener.posts})) == (3, 1)


def test_gone_means_stop(case, listener):
    deployment, _, start = case
    listener.replies = [Response(status=410)]
    start()
    deployment.advance(3000)
    assert len(listener.posts) == 1


@pytest.mark.parametrize("as_a_date", [False, True])
def test_retry_after_is_honoured(case, listener, as_a_date):
    deployment, _, start = case
    after = format_datetime(deployment.now + timedelta(seconds=1000)) if as_a_date else "1000"
    listener.replies = [Response(status=429, headers={"retry-after": after})]
    start()
    deployment.advance(800)
    assert len(listener.posts) == 1
    deployment.advance(400)
    assert len(listener.posts) == 2


def test_a_bus_that_is_down_holds_up_neither_the_run_nor_the_webhook(announcing, listener, monkeypatch):
    deployment = announcing(webhook_events=ALL, event_bus="default")
    with monkeypatch.context() as down:
        down.setattr(deployment._cloud, "publish", lambda *_: 1 / 0)
        assert run(deployment).status == "completed"
        deployment.advance(3600)
    deployment.advance(DAY)

    assert [type for type, _ in listener.told + on_the_bus(deployment)] == ["run.completed"] * 2


def test_an_erased_run_is_not_told_of(announcing, listener, sql):
    deployment, listener.replies = announcing(webhook_events=ALL), [Response(status=500)]
    deployment.client.erase_run(run(deployment).run_id)
    deployment.advance(DAY)
    assert (len(listener.posts), sql("SELECT id FROM outlast.runs")) == (1, [])


def test_a_bad_choice_of_events_is_refused(outlast_deploy, announcing):
    with pytest.raises(ValueError, match=r"'run\.finished' is not one of"):
        announcing(webhook_events=["run.finished"])
    with pytest.raises(ValueError, match="needs a webhook"):
        outlast_deploy(Harness(), webhook_events=ALL)
