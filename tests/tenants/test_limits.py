from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from outlast import ApiError, Rules
from outlast.api.resolver import Services
from outlast.local.lambda_events import Context, http_event
from outlast_functions import api
from tests.api.test_access import client_with
from tests.loop.shop import Shop
from tests.scripted import Script, call, run


def refusal(deployment, **settings):
    with pytest.raises(ApiError) as raised:
        deployment.client.start("support", "hi", **settings)
    return raised.value.status, raised.value.code, raised.value.retry_after


def test_a_tenant_has_only_so_many_open_runs(deploy):
    deployment = deploy(Script().agent())
    client = deployment.client
    client.set_limits(open_runs=1)
    client.set_limits("large", open_runs=2)
    first = client.start("support", "hi", tenant="acme", idempotency_key="once")
    for tenant in ("large", "large", None, None):
        client.start("support", "hi", tenant=tenant)

    assert refusal(deployment, tenant="acme") == refusal(deployment, tenant="large") == (429, "too_many_runs", 5)
    with pytest.raises(ApiError, match="`open_runs` is 1"):
        client.fork(first.run_id, "hi")
    assert client.start("support", "hi", tenant="acme", idempotency_key="once").run_id == first.run_id
    assert len(list(client.runs())) == 5
    deployment.drain()
    assert run(deployment, tenant="acme").status == "completed"


def test_starts_at_the_same_moment_cannot_pass_the_limit(deploy):
    deployment = deploy(Script().agent())
    deployment.client.set_limits(open_runs=3)
    body = b'{"kind": "support", "input": "hi", "tenant": "acme"}'

    def start(_):
        engine = deployment._new_engine()
        event = http_event("POST", "/v1/runs", "", {"x-api-key": deployment.api_key}, body)
        with closing(engine.database):
            return api.handle(Services(engine), event, Context())["statusCode"]

    with ThreadPoolExecutor(12) as pool:
        assert sorted(pool.map(start, range(12))) == [201] * 3 + [429] * 9


def test_the_start_rate_allows_a_minutes_worth_at_once_and_says_when_to_come_back(deploy):
    deployment = deploy(Script().agent())
    deployment.client.set_limits("acme", starts_per_minute=7)
    for _ in range(7):
        deployment.client.start("support", "hi", tenant="acme")

    assert refusal(deployment, tenant="acme") == refusal(deployment, tenant="acme") == (429, "too_many_starts", 9)
    assert run(deployment, tenant="other").status == "completed"
    deployment.advance(9)
    assert run(deployment, tenant="acme").status == "completed"
    assert refusal(deployment, tenant="acme")[0] == 429


def test_setting_one_limit_leaves_the_others(deploy):
    client = deploy(Script().agent()).client
    client.set_limits("acme", open_runs=5, retention_days=30)
    client.set_limits("acme", open_runs=None, starts_per_minute=9)

    assert [tuple(dict(limits).values()) for limits in client.limits()] == [("acme", None, 9, 30)]


def test_the_audit_log_says_who_changed_what_once(deploy):
    deployment = deploy(Shop(call("refund", amount=1)).agent(), policy=Rules(write="ask"))
    client, approver = deployment.client, client_with(deployment, "approver", "acme")
    [approval], [_, key] = run(deployment, tenant="acme").approvals, client.keys()
    deployment.advance(10)
    for _ in range(2):
        approver.reject(approval.run_id, approval.signal, "a private reason")
    for _ in range(2):
        client.revoke_key(key.id)
        client.set_budget("day", tenant="acme", tokens=5)
        client.set_limits("acme", open_runs=5)
        client.erase_run(approval.run_id)
    client.erase_tenant("acme")

    entries = list(client.audit())[::-1]
    assert [(entry.by, entry.action, entry.tenant) for entry in entries] == [
        ("deploy", "key_created", None),
        ("first", "key_created", "acme"),
        (key.id, "decided", "acme"),
        *(("first", action, "acme") for action in ("key_revoked", "budget_set", "limits_set", "run_erased")),
        ("first", "tenant_erased", "acme"),
    ]
    assert entries[2].details == {"run_id": approval.run_id, "signal": approval.signal, "decision": "reject"}
    assert (entries[2].at, entries[4].details["tokens"]) == (deployment.now, 5)
    assert len(list(client._pages("/v1/audit", limit=1, action="key_created"))) == 2
