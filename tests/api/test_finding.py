"""Finding runs by tag, time, stop and failure."""

from datetime import timedelta

import pytest

from outlast import ApiError, Client
from tests.agents.bot import Bot, fail
from tests.api.conftest import http_of
from tests.commands import commands
from tests.scripted import call, run


@pytest.fixture
def deployment(deploy):
    return deploy(Bot(bug=[fail], long=[call("lookup")]).agent())


def found(client, **filters):
    return [each.run_id for each in client.runs(**filters)]


def test_a_run_must_have_every_tag_and_a_key_finds_only_its_tenants(deployment):
    client, odd = deployment.client, "a:b, c&d=é%"
    first, second, third = (
        client.start("support", "hi", tags=tags, tenant=tenant).run_id
        for tags, tenant in (({"order": odd}, "acme"), ({"order": odd, "shop": "1"}, None), ({"shop": "1"}, "acme"))
    )
    theirs = Client(
        "http://outlast.test", client.create_key("reader", tenant="acme").key, transport=deployment.transport
    )

    assert client.get(first).tags == next(client.runs(tenant="acme", tags={"order": odd})).tags == {"order": odd}
    assert found(client, tags={"order": odd}) == [second, first]
    assert found(client, tags={"shop": "1", "order": odd}) == [second]
    assert found(client, tags={"order": "a"}) == []
    assert found(theirs, tags={"shop": "1"}) == [third]

    page = http_of(deployment).get("/v1/runs?tag=shop:1&limit=1").json()
    rest = http_of(deployment).get(f"/v1/runs?tag=shop:1&cursor={page['next_cursor']}").json()
    assert [each["run_id"] for each in page["runs"] + rest["runs"]] == [third, second]


def test_by_time_stop_and_failure(deployment):
    client, began, ids = deployment.client, deployment.now, []
    for input in ("bug", "long", "hi"):
        ids.append(run(deployment, input, max_steps=0).run_id)
        deployment.advance(30)
    second = began + timedelta(seconds=30)

    assert (found(client, since=second), found(client, until=second)) == (ids[:0:-1], ids[:1])
    assert found(client, since=second, until=second + timedelta(seconds=1)) == ids[1:2]
    assert (found(client, since=deployment.now + timedelta(days=1)), found(client, until="2001-01-01")) == ([], [])
    assert [found(client, stop=stop) for stop in ("failed", "steps_exhausted", "completed")] == [[id] for id in ids]
    assert found(client, failure="agent_error") == ids[:1]


def test_a_fork_and_a_retry_keep_the_tags_and_the_threads_next_run_does_not(deployment):
    client, tags = deployment.client, {"order": "A-1"}
    stopped = run(deployment, "long", max_steps=0, tags=tags)
    retried = client.wait(client.retry(stopped.run_id, max_steps=1).run_id)
    fork = client.fork(retried.run_id, "more")
    run(deployment, thread_id=stopped.thread_id)

    assert found(client, tags=tags) == [fork.run_id, retried.run_id, stopped.run_id]


@pytest.mark.parametrize("erase", [lambda client, id: client.erase_run(id), lambda client, _: client.erase_tenant("t")])
def test_erasure_leaves_no_tag(deployment, sql, erase):
    erase(deployment.client, run(deployment, tags={"email": "ann@example.com"}, tenant="t").run_id)
    deployment.advance(3600)

    tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = 'outlast'")
    assert not [name for (name,) in tables if "ann@" in str(sql(f"SELECT row::text FROM outlast.{name} row"))]


@pytest.mark.parametrize(
    "tags", [{"a:b": "c"}, {"a": ""}, {"a": 1}, {"a": "\0"}, {"a": "x" * 129}, {str(n): "a" for n in range(17)}]
)
def test_a_bad_tag_is_refused(deployment, tags):
    with pytest.raises(ApiError, match=r"body\.tags"):
        deployment.client.start("support", "hi", tags=tags)


def test_a_filter_that_is_no_tag_is_refused(deployment):
    assert {http_of(deployment).get(f"/v1/runs?tag={tag}").status_code for tag in ("order", "", "a:%00")} == {422}


def test_the_commands(deployment, monkeypatch):
    cli = commands(deployment, monkeypatch)
    failed = cli("run", "support", "bug", "--tag", "order:A:1", "--json", exits=1)
    run(deployment)

    for filter in (["--tag", "order:A:1"], ["--failure", "agent_error"], ["--stop", "failed", "--since", "1h"]):
        assert [each["run_id"] for each in cli("runs", "list", *filter, "--json")] == [failed["run_id"]]
    assert cli("runs", "list", "--until", "1h", "--json") == []
    assert "NAME:VALUE" in cli("runs", "list", "--tag", "order", exits=2, stream="stderr")
