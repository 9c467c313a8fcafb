"""Carry on from a failure: retry one run, or all that match."""

from outlast.loop.feature import Feature
from outlast.loop.stored import NOBODY

FEATURE = Feature(
    __name__,
    passes_on=NOBODY,
    workflows=[".flow:RETRIES"],
    activities={"retries": ".step:retry_the_next"},
    api=[".routes"],
)
