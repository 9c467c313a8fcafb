import pytest
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider

from outlast.bridge.affinity import affinity_settings
from tests.bridge.providers import Anthropic, Bedrock, OpenAI
from tests.bridge.test_providers import serve  # noqa: F401
from tests.scripted import run

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error:The `extra_headers` setting")
NOWHERE = OpenAI(url="http://127.0.0.1:1")  # for models that send nothing


def hints(server):
    return [
        (headers.get("x-session-id"), headers.get("x-session-affinity"), body.get("prompt_cache_key"))
        for headers, body in zip(server.headers, server.bodies, strict=True)
    ]


def hinted(model, **settings):
    return set(affinity_settings(model, settings, "key", session_header=True, prompt_cache_key=True)) - set(settings)


@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Bedrock])
def test_hints_hold_through_a_crash_and_across_a_threads_runs(deploy, serve, provider):
    server = serve(provider)
    deployment = deploy(Agent(server.model(), name="support"))
    deployment.crash_next("model")

    assert [run(deployment, thread_id="ticket-7").output for _ in range(2)] == ["done", "done"]
    key = hints(server)[0][0]
    assert key and "ticket" not in key
    assert hints(server) == [(key, key, key if provider is OpenAI else None)] * 3


def test_hints_differ_for_a_fork_and_for_another_tenant(deploy, serve):
    server = serve(OpenAI)
    deployment = deploy(Agent(server.model(), name="support"))
    source = run(deployment, thread_id="t", tenant="acme")
    run(deployment, thread_id="t", tenant="other")
    deployment.client.wait(deployment.client.fork(source.run_id, "And?").run_id)

    assert [len(set(values)) for values in zip(*hints(server), strict=True)] == [3, 3, 3]


@pytest.mark.parametrize(
    ("option", "sent"), [("session_header", [False, False, True]), ("prompt_cache_key", [True, True, False])]
)
def test_each_hint_can_be_turned_off(deploy, serve, option, sent):
    server = serve(OpenAI)
    run(deploy(Agent(server.model(), name="support"), **{option: False}))

    assert [*map(bool, *hints(server))] == sent


@pytest.mark.parametrize("owner", ["agent", "model", "member"])
def test_explicit_settings_win(deploy, serve, owner):
    server = serve(OpenAI)
    settings = {owner: {"extra_headers": {"X-Session-ID": "mine"}, "openai_prompt_cache_key": "my key"}}
    model = server.model(settings=settings.get("model") or settings.get("member"))
    model = FallbackModel(model, server.model()) if owner == "member" else model
    run(deploy(Agent(model, name="support", model_settings=settings.get("agent"))))

    assert hints(server) == [("mine", None, "my key")]


@pytest.mark.parametrize(("teams", "with_hint"), [("aa", True), ("ab", False)])
def test_the_members_of_a_fallback_keep_their_own_headers(deploy, serve, teams, with_hint):
    server = serve(OpenAI, errors=[500])
    models = [server.model(settings={"extra_headers": {"x-team": team}}) for team in teams]
    run(deploy(Agent(FallbackModel(*models), name="support")))

    assert [(sent["x-team"], "x-session-id" in sent) for sent in server.headers] == [(t, with_hint) for t in teams]


def test_a_fallback_to_another_provider_takes_the_hints(deploy, serve):
    first, second = serve(OpenAI, errors=[500]), serve(Bedrock)

    assert run(deploy(Agent(FallbackModel(first.model(), second.model()), name="support"))).output == "done"
    [(key, _, cache_key)] = hints(first)
    assert key and (cache_key, hints(second)) == (key, [(key, key, None)])


@pytest.mark.parametrize(
    ("names", "keyed"),
    [(["openai/gpt-5"], True), (["llama-3"], False), (["gpt-oss-120b"], False), (["gpt-4o", "llama-3"], False)],
)
def test_only_gpt_models_are_sent_a_cache_key(names, keyed):
    assert ("openai_prompt_cache_key" in hinted(FallbackModel(*map(NOWHERE.model, names)))) == keyed


def test_no_header_is_added_where_it_is_useless_or_harmful():
    class Headerless(TestModel):
        unsupported_settings = frozenset({"extra_headers"})

    client = AsyncOpenAI(base_url=NOWHERE.url, api_key="dummy", default_headers={"X-Session-Id": "mine"})

    assert hinted(TestModel()) == set()
    assert "extra_headers" in hinted(FallbackModel(NOWHERE.model(), TestModel()))
    assert "extra_headers" not in hinted(FallbackModel(NOWHERE.model(), Headerless()))
    assert "extra_headers" not in hinted(NOWHERE.model(), openai_transport="websocket")
    assert "extra_headers" not in hinted(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))
