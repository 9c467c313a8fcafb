import pytest
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    CombinedCapability,
    Instrumentation,
    ModelFallback,
    PrefixTools,
    ReinjectSystemPrompt,
    RetryOnModelErrors,
)

from outlast import Harness
from tests.scripted import Script, run


class Counter(AbstractCapability):
    async def for_run(self, ctx):
        return Counter()


class Unsupported(AbstractCapability):
    def durable_unsupported_reason(self, engine):
        return f"{engine.engine_name} would lose its socket"


class CountingFallback(ModelFallback):
    async def for_run(self, ctx):
        return await super().for_run(ctx)


@pytest.mark.parametrize(
    ("capability", "message"),
    [
        (Unsupported(), r"Outlast would lose its socket.*accept_capabilities=\[Unsupported\]"),
        (Counter(), r"state for a run in memory.*accept_capabilities=\[Counter\]"),
        (CombinedCapability([Counter()]), "Counter"),
        (PrefixTools(Counter(), prefix="x"), "Counter"),
        (CountingFallback("test"), "CountingFallback"),
        (ReinjectSystemPrompt(replace_existing=True), "Use it without `replace_existing`"),
        (BatchModelRequests(), "Use the provider's live API"),
        (RetryOnModelErrors(), "Use Outlast's own retries"),
    ],
)
def test_a_capability_that_cannot_run_in_steps_is_refused(capability, message):
    with pytest.raises(ValueError, match=message):
        Harness().add(Script().agent(capabilities=[capability]))


@pytest.mark.parametrize("kind", [Counter, Unsupported])
def test_an_accepted_capability_runs(deploy, kind):
    assert run(deploy(Script().agent(capabilities=[kind()]), accept_capabilities=[kind])).output == "done"


def test_accepting_a_capability_accepts_it_inside_a_wrapper(deploy):
    agent = Script().agent(capabilities=[PrefixTools(Unsupported(), prefix="x")])

    assert run(deploy(agent, accept_capabilities=[Unsupported])).output == "done"


def test_accepting_one_capability_does_not_accept_another():
    with pytest.raises(ValueError, match="Unsupported"):
        Harness().add(Script().agent(capabilities=[Counter(), Unsupported()]), accept_capabilities=[Counter])


def test_tested_capabilities_need_no_acceptance(deploy):
    capabilities = [Instrumentation(), ModelFallback("test"), ReinjectSystemPrompt()]

    assert run(deploy(Script().agent(capabilities=capabilities))).output == "done"
