"""The manual's Python samples run, in the order in which a reader meets them."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from pydantic_ai.models.test import TestModel

import outlast
from outlast.features.mesh import MeshOptions
from outlast.harness import manifest_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_sample(page):
    module = ModuleType("sample")
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], vars(module))
    return module


@pytest.fixture
def app(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "unused")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setitem(sys.modules, "app", run_sample("README.md"))
    return sys.modules["app"]


def test_the_readmes_agent_passes_the_sample_test(app, outlast_deploy):
    run_sample("docs/local.md").test_an_unanswered_refund_times_out(outlast_deploy)


def test_the_client_sample_approves_a_refund_under_the_sample_policy(app, deploy, monkeypatch, capsys):
    deployment = deploy(app.support, policy=run_sample("docs/approvals.md").policy)
    monkeypatch.setattr(outlast, "Client", lambda: deployment.client, raising=False)
    with app.support.override(model=TestModel()):
        run_sample("docs/api.md")

    assert re.match("completed .*Refunded", capsys.readouterr().out)


def test_the_conversation_sample_continues_a_thread_and_forks_it(app, deploy, monkeypatch):
    deployment = deploy(app.support)
    monkeypatch.setattr(outlast, "Client", lambda: deployment.client, raising=False)
    with app.support.override(model=TestModel(call_tools=[])):
        sample = run_sample("docs/conversations.md")

    assert [len(deployment.client.messages(run.run_id)) for run in (sample.second, sample.again)] == [4, 4]


def test_the_remote_sample_approves_a_refund_and_the_integration_sample_finds_its_run(
    app, outlast_deploy, monkeypatch, capsys
):
    deployment = outlast_deploy(app.harness)
    monkeypatch.setattr(outlast, "Client", lambda: deployment.client, raising=False)
    with app.support.override(model=TestModel()):
        for page in ("remote-agents", "integrations"):
            run_sample(f"docs/{page}.md")

    assert re.fullmatch(r".*Refunded.*\nrun_\w+ running\n", capsys.readouterr().out)


def test_the_spending_sample_prints_a_tenants_tokens(app, deploy, monkeypatch, capsys):
    deployment = deploy(app.support)
    monkeypatch.setattr(outlast, "Client", lambda: deployment.client, raising=False)
    with app.support.override(model=TestModel(call_tools=[])):
        deployment.client.wait(deployment.client.start("support", "hi", tenant="acme").run_id)
    run_sample("docs/spending.md")

    assert re.match(r"acme test:test \d+", capsys.readouterr().out)


def test_the_named_agent_sample_prints_an_answer(app, deploy, monkeypatch, capsys):
    deployment = deploy(app.support)
    monkeypatch.setattr(outlast, "Client", lambda: deployment.client, raising=False)
    with app.support.override(model=TestModel(call_tools=[], custom_output_text="On its way.")):
        run_sample("docs/named-agents.md")
    assert capsys.readouterr().out == "On its way.\n"


def test_the_workspace_sample_saves_a_file(outlast_deploy):
    client = outlast_deploy(run_sample("docs/workspaces.md").harness).client
    assert client.read_file(client.wait(client.start("writer", "hi").run_id).run_id, "draft.md") == b"a"


def test_the_function_sample_publishes_after_consent(outlast_deploy):
    client = outlast_deploy(run_sample("docs/functions.md").harness).client
    run = client.wait(client.start("article", "Otters").run_id)
    client.answer(run.run_id, "consent", True)
    assert client.wait(run.run_id).output.startswith("Published")


def test_the_mesh_sample_offers_a_peer():
    assert manifest_of(run_sample("docs/mesh.md").harness).kinds["planner"].options(MeshOptions).mandate.peers == (
        "researcher",
    )


def test_the_sampling_sample_selects_a_draw(outlast_deploy):
    client = outlast_deploy(run_sample("docs/sampling.md").harness).client
    client.set_policy("support", "sampling", strategies=["best_of_n"], max_draws=2)
    assert (
        client.wait(client.sample("support", "hi", "best_of_n", 2, scorer="brief").run_id).output["selected"]["draw"]
        == 1
    )


def test_the_preset_sample_adds_two_agents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("support.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/presets.md").read_text(), re.S)[1])
    kinds = manifest_of(run_sample("docs/presets.md").harness).kinds

    assert {name: kind.limits.read_only for name, kind in kinds.items()} == {"support": False, "triage": True}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="ignore")  # one is a picture
        headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall("^#+ .*", text, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings]
