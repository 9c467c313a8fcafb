"""Hand a segment's result to the app: to the log, the operator's webhook or a function. Tell others of events too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic.json_schema import SkipJsonSchema

from outlast.loop.context import RunInfo
from outlast.loop.feature import Feature
from outlast.loop.limits import Options
from outlast.loop.stored import FORK, NOBODY, OWN, View

_LogIfTrue = BeforeValidator(lambda value: "log" if value is True else None if value is False else value)


@dataclass(frozen=True, kw_only=True)
class Delivery(RunInfo):
    """Given to a `deliver=` function."""

    kind: str
    key: str  # the same in every attempt at this delivery
    stop: str
    text: str
    notice: str | None  # set when a bound ended the segment


class DeliveryOptions(Options):
    deliver: Annotated[Literal["log", "webhook"] | SkipJsonSchema[Callable[..., Any]] | None, _LogIfTrue] = None


class DeliveryFacts(View):
    delivers: Annotated[bool, OWN, NOBODY] = False
    silent: Annotated[bool, OWN, NOBODY] = False  # its answer was that there is nothing to say
    last_turn: Annotated[int | None, OWN, NOBODY] = (
        None  # the event whose text is delivered if a bound ends the segment
    )


FEATURE = Feature(
    __name__,
    passes_on=FORK,
    after=["sampling"],  # only an answer that has passed its check
    options=DeliveryOptions,
    facts=DeliveryFacts,
    event_fields=["error"],
    step=[".step:NoteWhatToDeliver"],
    flow=[".flow:with_delivery"],
    notices=[".notices:notices"],
    workflows=[".flow:DELIVERY"],
    activities={"deliver": ".step:deliver"},
)
