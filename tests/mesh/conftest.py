import pytest

from outlast import Harness
from tests.mesh.team import labelled


@pytest.fixture
def team(outlast_deploy):
    """`team(bot, support={...}, helper={...})`: that one bot under each kind, with those profiles."""

    def team(bot, settings=None, durable=None, chain=False, **profiles):
        harness = Harness(**settings or {})
        for name, profile in profiles.items():
            harness.add(
                labelled(bot.agent(name, instructions=f"You are {name}.", description=f"The {name}.")), **profile
            )
        for name, options in (durable or {}).items():
            harness.peer(name, **options)
        return outlast_deploy(harness, chain=chain)

    return team
