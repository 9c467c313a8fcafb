import pytest

from outlast import Harness

WIDE = {"strategies": ["best_of_n", "rejection"], "max_draws": 8, "max_concurrent_draws": 4, "max_answer_retries": 2}


@pytest.fixture
def sampler(outlast_deploy):
    """The bot as `support`, under a policy that allows these `scorers`, with `judge` as a judge's model."""

    def sampler(bot, scorers=None, judge=None, policy=None, settings=None, **profile):
        harness = Harness(models={"judge": judge.agent().model} if judge else {}, **settings or {})
        harness.add(bot.agent(), **profile)
        harness.add(bot.agent("helper"))
        harness.peer("far", "helper/x")
        for id, scorer in (scorers or {}).items():
            harness.scorer(id, scorer, judge=bool(judge))
        deployment = outlast_deploy(harness)
        judging = {"scorers": {"only": [*scorers]}, "judge_models": ["judge"]} if judge else {}
        deployment.client.set_policy("support", "sampling", **WIDE | judging | (policy or {}))
        return deployment

    return sampler
