import asyncio

import pytest
from pydantic_ai.models.test import TestModel

from outlast import Attempt, ExactMatch, Harness, JsonSchema, Judge
from outlast.features.sampling.draws import select

SCHEMA = {"type": "array", "prefixItems": [{"$ref": "#/$defs/n"}], "$defs": {"n": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("scorer", "attempt", "accepted"),
    [
        (ExactMatch(" 42"), Attempt(answer="42\n"), True),
        (ExactMatch("42"), Attempt(answer="43", target="43"), True),
        (ExactMatch("42"), Attempt(answer="42."), False),
        (ExactMatch("42"), Attempt(answer="42", stop="output_capped"), False),
        (JsonSchema(SCHEMA), Attempt(answer="Here:\n```json\n[1]\n```"), True),
        (JsonSchema(), Attempt(answer=[1], target=SCHEMA), True),
        (JsonSchema(SCHEMA), Attempt(answer='["1"]'), False),
        (JsonSchema(SCHEMA), Attempt(answer="one"), False),
        (JsonSchema({"type": "number"}), Attempt(answer="NaN"), False),
        (JsonSchema(SCHEMA), Attempt(answer="[1]", stop="steps_exhausted"), False),
    ],
)
def test_a_built_in_scorer_gives_one_or_rejects(scorer, attempt, accepted):
    verdict = scorer(attempt)
    assert verdict == {"score": 1.0} if accepted else list(verdict) == ["reject"]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ('{"score": 11}', {"score": 10}),
        ('```\n{"score": -1}\n```', {"score": 0}),
        ('{"reject": "Rude."}', {"reject": "Rude."}),
        ("Very good!", {"reject": "The judge's reply could not be read."}),
    ],
)
def test_a_judge_is_clamped_and_can_be_tested_alone(reply, verdict):
    attempt = Attempt(answer="hi", judge_model=TestModel(custom_output_text=reply))
    assert asyncio.run(Judge("Be polite.", range=(0, 10))(attempt)) == verdict


def test_select_takes_the_highest_and_then_the_lowest_draw_and_never_a_reject():
    verdicts = [{"reject": "no"}, {"score": -1}, {"score": 2}, {"score": 2}]
    draws = [{"draw": number, "verdict": verdict} for number, verdict in enumerate(verdicts)]
    assert [select(each) for each in (draws, draws[::-1], draws[:1], [])] == [draws[2], draws[2], None, None]


def test_a_bad_id_or_timeout_is_refused():
    with pytest.raises(ValueError, match="1 to 64"):
        Harness().scorer("Not An Id", ExactMatch())
    with pytest.raises(ValueError, match="13 minutes"):
        Harness(score_timeout=781)
