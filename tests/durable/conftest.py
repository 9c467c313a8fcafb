import pytest

from outlast import Harness
from tests.durable.world import World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def deploy_function(outlast_deploy):
    """The function is the kind `job`. `agents` are added beside it, each alone or with its profile."""

    def deploy(function, *agents, chain=False, settings=None, **bounds):
        return outlast_deploy(harness_of(function, *agents, settings=settings, **bounds), chain=chain)

    return deploy


def harness_of(function, *agents, settings=None, **bounds):
    harness = Harness(**settings or {})
    harness.workflow(name="job", **bounds)(function)
    for each in agents:
        agent, profile = each if isinstance(each, tuple) else (each, {})
        harness.add(agent, **profile)
    return harness


def job(deployment, input=None, **settings):
    """Once it has ended or is suspended."""
    return deployment.client.wait(deployment.client.start("job", input, **settings).run_id)


def events(deployment, run, type):
    return [event for event in deployment.client.events(run.run_id) if event.type == type]
