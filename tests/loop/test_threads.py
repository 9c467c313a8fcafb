import pytest
from pydantic_ai import BinaryContent, ImageUrl

from outlast import ApiError, Harness, Rules
from outlast.engine import runs
from tests.loop.shop import Shop
from tests.scripted import Script, call, run


def said(messages):
    return [part.content for message in messages for part in message.parts if hasattr(part, "content")]


def refusal(request, *arguments, **options):
    with pytest.raises(ApiError) as error:
        request(*arguments, **options)
    return error.value.status, error.value.code


def deploy_again(deployment, agent):
    harness = Harness()
    harness.add(agent)
    deployment.redeploy(harness)


def test_a_thread_goes_on_under_todays_system_prompt_through_a_crash(deploy):
    deployment = deploy(Shop(call("refund", amount=1), "one").agent(system_prompt="old"))
    first, shop = run(deployment, "a"), Shop(None, None, "two")
    deploy_again(deployment, shop.agent(system_prompt="new"))
    deployment.crash_next("model")
    second = run(deployment, "b", thread_id=first.thread_id)

    assert (second.output, second.thread_id, second.usage.requests, shop.ran) == ("two", first.thread_id, 1, [])
    assert said(shop.requests[-1]) == ["new", "a", "refunded 1", "one", "b"]
    assert [r.run_id for r in deployment.client.runs(thread_id=first.thread_id)] == [second.run_id, first.run_id]


def test_a_threads_id_is_the_callers_to_choose_and_belongs_to_one_tenant(deploy):
    script = Script()
    deployment = deploy(script.agent())
    for input, tenant in (("a", "acme"), ("b", "other"), ("c", None), ("d", "acme")):
        run(deployment, input, thread_id="ticket-7", tenant=tenant)

    assert [said(request) for request in script.requests] == [["a"], ["b"], ["c"], ["a", "done", "d"]]


def test_a_run_that_recorded_nothing_passes_the_thread_on_whole(deploy):
    script = Script("one")
    deployment = deploy(script.agent())
    run(deployment, "a", thread_id="t")
    deployment.client.cancel(deployment.client.start("support", "b", thread_id="t").run_id)
    run(deployment, "c", thread_id="t")

    assert said(script.requests[-1]) == ["a", "one", "c"]


def test_a_thread_cancelled_at_a_wait_goes_on_without_running_the_call(deploy):
    shop = Shop(call("refund", amount=1))
    deployment = deploy(shop.agent(), policy=Rules(write="ask"))
    deployment.client.cancel(run(deployment, thread_id="t").run_id)

    assert (run(deployment, thread_id="t").output, shop.ran) == ("done", [])
    assert [result.outcome for result in shop.results] == ["skipped"]


def test_a_thread_takes_one_run_at_a_time_of_one_kind(outlast_deploy, monkeypatch):
    harness = Harness()
    for name in ("support", "other"):
        harness.add(Script().agent(name), allow_history=True)
    deployment = outlast_deploy(harness)
    client, first = deployment.client, run(deployment, thread_id="t")
    stale = runs.last_of_thread(deployment._engine, None, "t")

    assert refusal(client.start, "other", "hi", thread_id="t") == (422, "other_kind")
    assert refusal(client.start, "support", "hi", thread_id="t", history=[{}]) == (422, "thread_has_history")
    second = client.start("support", "hi", thread_id="t", idempotency_key="k")
    assert client.start("support", "hi", thread_id="t", idempotency_key="k").run_id == second.run_id
    assert refusal(client.start, "support", "hi", thread_id="t") == (409, "thread_busy")
    assert refusal(client.fork, first.run_id, "hi", thread_id="t") == (409, "thread_taken")
    monkeypatch.setattr(runs, "last_of_thread", lambda *_: stale)  # as a start that races the second would read it
    assert refusal(client.start, "support", "hi", thread_id="t") == (409, "thread_taken")


@pytest.mark.parametrize(
    ("turn", "input", "sent", "ran"),
    [
        (0, None, ["fixed", "a"], [("lookup", "A"), ("refund", 1)]),
        (1, None, ["fixed", "a", "order A"], [("refund", 1)]),
        (2, "Shorter.", ["fixed", "a", "order A", "refunded 9", "Shorter."], []),
        (None, "And?", ["fixed", "a", "order A", "refunded 9", "wrong", "And?"], []),
    ],
)
def test_a_fork_pays_only_for_the_turns_from_where_it_starts(deploy, turn, input, sent, ran):
    deployment = deploy(Shop(call("lookup"), call("refund", amount=9), "wrong").agent(system_prompt="broken"))
    client, source = deployment.client, run(deployment, "a", tenant="acme")
    before, shop = client.messages(source.run_id), Shop(call("lookup"), call("refund", amount=1))
    deploy_again(deployment, shop.agent(system_prompt="fixed"))
    deployment.crash_next("model")
    fork = client.wait(client.fork(source.run_id, input, turn=turn).run_id)

    assert (said(shop.requests[0]), shop.ran) == (sent, ran)
    assert (fork.output, fork.usage.requests, fork.tenant) == ("done", len(ran) + 1, "acme")
    assert (fork.thread_id != source.thread_id, client.messages(source.run_id)) == (True, before)
    assert next(client.events(fork.run_id)).forked_from == {"run_id": source.run_id, "turn": turn}


def test_a_fork_of_a_typed_answer_is_asked_for_it_again_and_stays_read_only(deploy):
    shop = Shop(call("final_result", response=1))
    deployment = deploy(shop.agent(output_type=int))
    client, source = deployment.client, run(deployment, "a", read_only=True)
    shop.replies = [call("refund", amount=1), call("final_result", response=2)]

    assert (client.wait(client.fork(source.run_id, turn=0).run_id).output, shop.ran) == (2, [])
    assert refusal(client.fork, source.run_id, turn=1) == (422, "no_such_turn")
    assert refusal(client.fork, source.run_id) == (422, "invalid_request")


def test_files_in_the_input_reach_the_model_whole_and_stay_on_the_thread(deploy):
    script, image = Script(call("missing")), BinaryContent(bytes(range(256)), media_type="image/png")
    deployment = deploy(script.agent())
    deployment.crash_next("model")
    run(deployment, ["What is this?", image, ImageUrl("https://example.com/a.png")], thread_id="t")
    run(deployment, thread_id="t")

    for request in script.requests:
        text, inline, linked = request[0].parts[0].content
        assert (text, inline.data, inline.media_type) == ("What is this?", image.data, "image/png")
        assert linked.url == "https://example.com/a.png"


@pytest.mark.parametrize(
    "file",
    [{"kind": "hologram"}, ImageUrl("s3://ours/a.png"), ImageUrl("http://a.test/a.png", force_download="allow-local")],
)
def test_a_file_that_is_malformed_or_would_use_the_deployments_rights_is_refused(deploy, file):
    client = deploy(Script().agent()).client
    run_id = client.start("support", "a").run_id

    assert refusal(client.start, "support", ["Look.", file]) == (422, "invalid_request")
    assert refusal(client.steer, run_id, ["Look.", file]) == (422, "invalid_request")
