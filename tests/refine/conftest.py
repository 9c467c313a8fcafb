import pytest

from outlast import Harness
from tests.agents.bot import fail
from tests.mesh.team import labelled


@pytest.fixture
def lab(outlast_deploy):
    """`bot` is the agents' own model, and each of `routes` is a bot too."""

    def lab(bot, scorer=None, profile=None, **routes):
        harness = Harness(models={name: each.agent().model for name, each in routes.items()})
        harness.add(labelled(bot.agent()), **profile or {})
        harness.add(labelled(bot.agent("helper")))
        harness.scorer("mine", scorer or fail)
        return outlast_deploy(harness)

    return lab
