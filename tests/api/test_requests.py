import json

import pytest
from openapi_spec_validator import validate

from tests.scripted import run


def start(**fields):
    return json.dumps({"kind": "support", "input": "hi"} | fields)


def nested(depth):
    return '{"kind": "support", "input": "hi", "context": ' + '{"a":' * depth + "1" + "}" * (depth + 1)


BAD_STARTS = [
    (start(kind="nope"), 422, "unknown_kind", "Deployed: support"),
    (start(kind="\0"), 422, "unknown_kind", "\\x00"),
    ('{"kind": ', 400, "invalid_json", "line 1"),
    ("", 400, "invalid_json", "EOF"),
    (b'{"input": "\xff"}', 400, "invalid_json", "unicode"),
    (start(input="\ud800"), 400, "invalid_json", "escape"),
    (start(context={"n": float("nan")}), 400, "invalid_json", "line 1"),
    ("[]", 422, "invalid_request", "body"),
    ("null", 422, "invalid_request", "body"),
    ("7", 422, "invalid_request", "body"),
    (start(input=""), 422, "invalid_request", "input"),
    (start(max_step=1), 422, "invalid_request", "max_step"),
    (start(max_steps=True), 422, "invalid_request", "max_steps"),
    (start(tenant="a\0"), 422, "invalid_request", "tenant"),
    (start(tenant="a\n"), 422, "invalid_request", "tenant"),
    (start(input="x" * 4 * 1024 * 1024), 413, "body_too_large", "4,194,304"),
    (nested(64), 400, "body_too_deep", "64"),
    (nested(100_000), 400, "body_too_deep", "64"),
]


def test_a_bad_start_is_refused_with_its_cause_and_changes_nothing(http, snapshot):
    before = snapshot()
    for body, status, code, cause in BAD_STARTS:
        reply = http.post("/v1/runs", content=body)
        assert (reply.status_code, reply.json()["code"]) == (status, code), body[:80]
        assert cause in reply.json()["detail"]
    assert snapshot() == before


def test_a_bad_decision_is_refused_and_the_wait_stays_open(deployment, http, snapshot):
    [approval] = run(deployment).approvals
    before = snapshot()
    for body, status in [
        ({"decision": "maybe"}, 422),
        ({"decision": "edit"}, 422),
        ({"decision": "approve", "arguments": {"amount": 2}}, 422),
        ({"decision": "reject", "reason": "x" * 256 * 1024}, 413),
    ]:
        assert http.post(approval.href, json=body).status_code == status
    assert snapshot() == before


def test_bad_paths_and_queries_are_refused(deployment, http):
    path = f"/v1/runs/{run(deployment).run_id}"
    for url, status in [
        ("/v1/nothing", 404),
        ("/v1/runs/run_0", 404),
        ("/v1/runs/%00", 404),
        ("/v1/runs?status=lost", 422),
        ("/v1/runs?kind=%00", 422),
        ("/v1/runs?limit=0", 422),
        ("/v1/approvals?cursor=x", 422),
        (f"{path}/events?after={10**20}", 422),
        (f"{path}/messages?cursor=-1", 422),
    ]:
        reply = http.get(url)
        assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), url


def test_json_is_taken_as_people_send_it(http):
    for body, content_type in [
        (start(), "application/x-www-form-urlencoded"),
        ("\ufeff" + start().replace(" ", "\r\n") + "\r\n\r\n", "application/json; charset=utf-8"),
        (nested(63), "text/plain"),
    ]:
        assert http.post("/v1/runs", content=body, headers={"content-type": content_type}).status_code == 201


def test_an_idempotency_key_gives_one_run_per_tenant(deployment, http):
    def post(**fields):
        return http.post("/v1/runs", content=start(**fields), headers={"Idempotency-Key": "order, 1"})

    first, again, other_body, other_tenant = post(), post(), post(input="bye"), post(tenant="acme")

    assert first.json()["run_id"] == again.json()["run_id"] != other_tenant.json()["run_id"]
    assert (other_body.status_code, other_body.json()["code"]) == (422, "idempotency_key_reused")
    assert len(list(deployment.client.runs())) == 2


@pytest.mark.parametrize("name", ["runs", "approvals", "keys", "messages"])
def test_lists_page_by_cursor(deployment, http, name):
    runs = [run(deployment) for _ in range(3)]
    deployment.client.cancel(runs[0].run_id)
    for _ in range(2):
        deployment.client.create_key("reader")
    path = f"/v1/runs/{runs[0].run_id}/messages" if name == "messages" else f"/v1/{name}"

    pages = [http.get(path, params={"limit": 1}).json()]
    while pages[-1]["next_cursor"]:
        pages.append(http.get(path, params={"limit": 1, "cursor": pages[-1]["next_cursor"]}).json())

    assert [item for page in pages for item in page[name]] == http.get(path).json()[name]
    assert len(pages) == (2 if name == "approvals" else 3)


def test_runs_are_filtered_and_events_resume_after_a_sequence(deployment):
    client, first, second = deployment.client, run(deployment, tenant="a"), run(deployment)
    client.cancel(second.run_id)

    assert [r.run_id for r in client.runs(status="cancelled")] == [second.run_id]
    assert [r.run_id for r in client.runs(tenant="a", kind="support")] == [first.run_id]
    assert list(client.runs(kind="other")) == []
    assert [event.sequence for event in client.events(first.run_id, after=2)] == [3, 4]


def test_the_openapi_document_is_valid_and_health_needs_no_key(http, sql):
    del http.headers["authorization"]

    validate(http.get("/v1/openapi.json").json())
    assert http.get("/v1/health").status_code == 200
    sql("DELETE FROM outlast.manifest")
    assert http.get("/v1/health").json()["code"] == "not_deployed"
