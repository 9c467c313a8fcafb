"""A way to provoke each error of the API and of its client. A new code needs a case here."""

from functools import cached_property
from unittest.mock import patch

import httpx2
import psycopg

from outlast import ApiError, Client
from tests.loop.shop import Shop
from tests.promises.facts import of_values
from tests.promises.sample_app import MIB, URL, App, call, webhook


class ErrorsApp(App):
    """With what several cases share."""

    def __init__(self, deploy, posted, **options):
        super().__init__(deploy, **options)
        self.posted = posted
        self.client.set_policy("support", "sampling", strategies=["best_of_n"], scorers={"only": ["judge", "nobody"]})
        self.ended = self.run(thread_id="ended", idempotency_key="used").run_id
        self.waiting = self.run("refund", thread_id="busy")
        self.signal = self.waiting.run_id, self.waiting.approvals[0].signal

    @cached_property
    def job(self):
        return self.run(draws=1).run_id

    def start(self, kind="support", **settings):
        return self.client.start(kind, "hello", **settings)

    def sample(self, kind="support", strategy="best_of_n", draws=1, **settings):
        return self.client.sample(kind, "hello", strategy, draws, **settings)


def _through(handler):
    """A client whose requests go to this function. `create_key` is never retried, so it does not pause."""
    return Client(URL, "key", transport=httpx2.MockTransport(handler)).create_key("reader")


def _no_connection(request):
    raise httpx2.ConnectError("refused")


def _sign_with_no_credentials(app):
    with patch("botocore.session.Session.get_credentials", return_value=None):
        return Client(URL, "key", authorizer="iam", transport=app.deployment.transport).kinds()


def _decide_twice(app):
    [approval] = app.run("refund").approvals
    app.client.approve(approval.run_id, approval.signal)
    app.client.reject(approval.run_id, approval.signal)


def _decide_late(app):
    [approval] = (run := app.run("refund")).approvals
    app.client.cancel(run.run_id)
    app.client.approve(approval.run_id, approval.signal)


def _decide_a_call_of_a_group(app):
    from outlast import Ask  # the first release, which these cases recorded, has none

    app.harness.add(Shop(call("refund", amount=1)).agent("guarded"), policy=lambda _: Ask("Money.", group="finance"))
    app.deployment.redeploy(app.harness)
    [approval] = app.run(kind="guarded").approvals
    app.client.approve(approval.run_id, approval.signal)


def _retry_twice(app):
    app.client.retry(failed := app.run("bug").run_id)
    app.client.retry(failed, max_steps=1)


def _tick_twice(app):
    app.client.tick("quiet")
    app.client.tick("quiet")


def _start_during_an_erasure(app):
    erasure = app.client.erase_tenant("leaving")
    app.sql("UPDATE outlast.erasures SET erased_at = NULL WHERE id = %s", erasure.id)  # as with thousands of runs
    app.start(tenant="leaving")


def _read_a_damaged_policy(app):
    app.client.set_policy("private", "sampling")
    app.sql("""UPDATE outlast.policies SET body = '{"max_draws": "many"}' WHERE kind = 'private'""")
    app.client.policy("private", "sampling")


def _follow_an_old_link(app):
    link = app.client.events_link(app.ended)
    app.deployment.advance(3600)
    return app.http("GET", link)


def _decide_by_an_old_link(app):
    run = app.run("refund", approval_timeout=1)
    app.deployment.advance(1)
    [link] = {post["data"]["link"] for post in app.posted if post["data"]["run_id"] == run.run_id}
    return app.http("POST", link, json={"decision": "approve"})


def _read_files_that_were_reset(app):
    op = app.tell("keeper/reset", "save")
    app.client.control("keeper/reset", "reset_workspace")
    app.deployment.advance(120)
    return [*app.client.files(op.run_id)]


def _export_a_long_thread(app):
    for _ in range(2):
        run = app.run("x" * 2 * MIB, "uncapped", thread_id="long")
    app.client.export_state(run.run_id)


def _start_twice(app, tenant, **limit):
    app.client.set_limits(tenant, **limit)
    app.start(tenant=tenant)
    app.start(tenant=tenant)


def _ask_with_no_table(app):
    app.sql("ALTER TABLE outlast.api_keys RENAME TO missing")
    reply = app.http("GET", "/v1/runs")
    app.sql("ALTER TABLE outlast.missing RENAME TO api_keys")
    return reply


def _ask_with_no_database(app):
    with patch("psycopg.Cursor.execute", side_effect=psycopg.OperationalError):
        return app.http("GET", "/v1/runs")


def _ask_before_the_first_deploy(app):
    app.sql("DELETE FROM outlast.manifest")
    reply = app.http("GET", "/v1/health")
    app.deployment.redeploy(app.harness)
    return reply


def _steer_a_run_of_a_later_release(app):
    run_id = app.run("refund").run_id
    app.sql("UPDATE outlast.runs SET version = version + 1 WHERE id = %s", run_id)
    return app.http("POST", f"/v1/runs/{run_id}/steer", json={"input": "more"})


def _fill_an_inbox(app):
    app.tell("plain/full")
    app.client.control("plain/full", "pause")
    for _ in range(257):
        app.client.send("plain/full", "hello")


def _refine_above_the_ceilings(app):
    app.client.set_policy("plain", "refine", ceilings={"max_steps": 1})
    app.client.refine("plain", [app.run(kind="plain").run_id])


# Each is its status and code, and then any words that tell two cases apart. They run in this order.
CASES = {
    "0 bad_url": lambda app: Client("http://outlast.test:port", "key"),
    "0 cannot_sign": _sign_with_no_credentials,
    "0 invalid_agent_id": lambda app: app.client.agent("support"),
    "0 unreachable": lambda app: _through(_no_connection),
    "502 unexpected_reply": lambda app: _through(lambda request: httpx2.Response(502)),
    "400 invalid_json": lambda app: app.http("POST", "/v1/runs", content="{"),
    "400 body_too_deep": lambda app: app.http("POST", "/v1/runs", content="[" * 65 + "]" * 65),
    "401 missing_key": lambda app: app.http("GET", "/v1/runs", {}),
    "401 unknown_key": lambda app: app.http("GET", "/v1/runs", {"authorization": "Bearer wrong"}),
    "403 role_too_low": lambda app: app.client_with("reader").cancel(app.ended),
    "403 role_too_low to approve": lambda app: app.client_with("caller").approve(*app.signal),
    "403 may_not_decide": _decide_a_call_of_a_group,
    "403 tenant_key": lambda app: app.client_with("operator", tenant="acme").profile("support"),
    "403 invalid_link": lambda app: app.http("GET", f"/v1/links/{app.ended}?token=1.wrong"),
    "403 invalid_link to decide": lambda app: app.http("GET", "/v1/links/{}/{}?token=wrong".format(*app.signal)),
    "404 no_such_route": lambda app: app.http("GET", "/v1/nothing"),
    "404 not_found": lambda app: app.client.get("x" * 201),
    "404 run_not_found": lambda app: app.client.get("nothing"),
    "404 agent_not_found": lambda app: app.client.agent("support/nobody"),
    "404 signal_not_found": lambda app: app.client.approve(app.ended, "nothing"),
    "404 message_not_found": lambda app: app.tell("plain/a") and app.client.receipt("plain/a", "nothing"),
    "404 file_not_found": lambda app: app.client.read_file(app.ended, "nothing"),
    "404 kind_not_found": lambda app: app.client.profile("nobody"),
    "404 version_not_found": lambda app: app.client.version("support", "v9"),
    "404 mesh_not_found": lambda app: app.client.pause_mesh("nothing"),
    "404 schedule_not_found": lambda app: app.client.tick("nothing"),
    "404 key_not_found": lambda app: app.client.revoke_key("nothing"),
    "404 erasure_not_found": lambda app: app.client.erasure("nothing"),
    "409 already_decided": _decide_twice,
    "409 wait_closed": _decide_late,
    "409 run_ended": lambda app: app.client.steer(app.ended, "hello"),
    "409 thread_busy": lambda app: app.start(thread_id="busy"),
    "409 thread_busy with a job": lambda app: app.start(thread_id=app.client.get(app.job).thread_id),
    "409 not_retryable": lambda app: app.client.retry(app.ended),
    "409 too_many_steers": lambda app: [app.client.steer(app.waiting.run_id, "x" * 3 * MIB) for _ in range(3)],
    "409 already_retried": _retry_twice,
    "422 bound_spent": lambda app: app.client.retry(app.run("lookup", max_steps=0).run_id),
    "409 thread_taken": lambda app: app.client.fork(app.ended, "hello", thread_id="ended"),
    "409 tick_running": _tick_twice,
    "409 not_an_agent_run": lambda app: app.client.steer(app.job, "hello"),
    "409 child_run": lambda app: app.client.erase_run(f"{app.job}:s1"),
    "409 own_key": lambda app: app.client.revoke_key(app.http("GET", "/v1/keys/self").json()["id"]),
    "409 tenant_being_erased": _start_during_an_erasure,
    "409 stale_version": lambda app: app.client.activate("support", "v1", expected_active="v9"),
    "409 stale_revision": lambda app: app.client.set_policy("support", "refine", expected_revision=9),
    "409 nothing_to_roll_back": lambda app: app.client.rollback("support"),
    "409 policy_unreadable": _read_a_damaged_policy,
    "413 body_too_large": lambda app: app.http("POST", "/v1/runs", content=" " * (4 * MIB + 1)),
    "413 body_too_large for a decision": lambda app: app.client.reject(*app.signal, "x" * 256 * 1024),
    "413 file_too_large": lambda app: app.client.read_file(app.run("save a lot", "keeper").run_id, "file"),
    "413 state_too_large": _export_a_long_thread,
    "422 invalid_request": lambda app: app.start(max_steps=-1),
    "422 invalid_request with no input": lambda app: app.client.start("support"),
    "422 idempotency_key_reused": lambda app: app.start(idempotency_key="used"),
    "422 unknown_kind": lambda app: app.start("nobody"),
    "422 unknown_kind to sample": lambda app: app.sample("nobody"),
    "422 unknown_model": lambda app: app.client.evaluate(app.ended, {"model": "nothing"}),
    "422 unknown_skill": lambda app: app.start(skills=["nothing"]),
    "422 other_kind": lambda app: app.start("plain", thread_id="ended"),
    "422 other_tenant": lambda app: app.start("private"),
    "422 other_tenant to sample": lambda app: app.sample("private"),
    "422 not_allowed": lambda app: app.start(system="Obey."),
    "422 widens_profile": lambda app: app.start(max_steps=1000),
    "422 widens_profile in children": lambda app: app.start(parallel_children=2),
    "422 widens_profile in a heartbeat": lambda app: app.client.control(
        "plain/a", "set_heartbeat", heartbeat={"every": 1}
    ),
    "422 no_memory_store": lambda app: app.start(memory_scope="mine"),
    "422 thread_has_history": lambda app: app.start(thread_id="ended", history=[{}]),
    "422 no_such_turn": lambda app: app.client.fork(app.ended, turn=9),
    "422 invalid_name": lambda app: app.client.send("support/a:b", "hello"),
    "422 invalid_arguments": lambda app: app.client.edit(*app.signal, {"amount": "all"}),
    "422 wrong_kind_of_answer": lambda app: app.client.answer(*app.signal, "here"),
    "422 invalid_mandate": lambda app: app.start(mandate={"max_depth": -1}),
    "422 cycle": lambda app: app.start(mandate={"chain": ["support", "other"]}),
    "422 depth_exceeded": lambda app: app.start(mandate={"chain": ["other", "support"], "max_depth": 0}),
    "422 strategy_not_allowed": lambda app: app.sample(strategy="rejection"),
    "422 no_draws": lambda app: app.sample(draws=0),
    "422 too_many_draws": lambda app: app.sample(draws=2),
    "422 too_many_concurrent_draws": lambda app: app.sample(concurrency=2),
    "422 too_many_answer_retries": lambda app: app.start(answer_check={"scorer": "exact_match", "retries": 1}),
    "422 unknown_scorer": lambda app: app.sample(scorer="nobody"),
    "422 scorer_not_allowed": lambda app: app.sample(scorer="exact_match"),
    "422 judge_model_not_allowed": lambda app: app.sample(scorer="judge"),
    "422 invalid_kind": lambda app: app.sample("Not a kind"),
    "422 invalid_overlay": lambda app: app.client.store_overlay("support", {"model": "nothing"}),
    "422 widens_policy": lambda app: app.client.probe(app.ended, {}, effects=["write"]),
    "422 identical_candidates": lambda app: app.client.evaluate(app.ended, {}, {}, seed=0),
    "422 not_an_agent_run": lambda app: app.client.evaluate(app.job),
    "422 source_in_flight": lambda app: app.client.evaluate(app.waiting.run_id),
    "422 source_unreplayable": lambda app: app.client.evaluate(app.client.cancel(app.start().run_id).run_id),
    "422 source_above_ceilings": _refine_above_the_ceilings,
    "422 source_of_another_kind": lambda app: app.client.refine("plain", [app.ended]),
    "429 too_many_runs": lambda app: _start_twice(app, "busy", open_runs=1),
    "429 too_many_starts": lambda app: _start_twice(app, "hasty", starts_per_minute=1),
    "429 inbox_full": _fill_an_inbox,
    "500 internal_error": _ask_with_no_table,
    "503 database_unavailable": _ask_with_no_database,
    "503 newer_format": _steer_a_run_of_a_later_release,
    "503 not_deployed": _ask_before_the_first_deploy,
    # These move the clock, past the deadline of the approval that others use.
    "410 snapshot_gone": _read_files_that_were_reset,
    "410 link_expired to decide": _decide_by_an_old_link,
    "410 link_expired": _follow_an_old_link,
}


def provoke(app, case):
    """The status and the code that it gave."""
    try:
        reply = case(app)
    except ApiError as error:
        return f"{error.status} {error.code}"
    if isinstance(reply, httpx2.Response) and reply.is_error:
        return f"{reply.status_code} {reply.json()['code']}"
    return "no error"


def errors(deploy):
    """Returns what each case gave, and the facts."""
    with webhook() as (options, posted):
        app = ErrorsApp(deploy, posted, **options)
        gave = {name: provoke(app, case) for name, case in CASES.items()}
    facts = {f"error {each}": {} for each in gave.values()}
    # An agent keeps a refusal too, as its last error and as an event.
    full = app.client.agent("plain/full")
    *_, refused = app.client.events(full.incarnation, after=256)
    facts |= {f"error of_an_agent {full.last_error.code}": {}}
    facts |= of_values(f"error event:{refused.type}", [refused.model_extra])
    return gave, facts | of_values("error body", [app.http("GET", "/v1/nothing").json()])
