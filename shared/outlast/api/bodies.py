"""Request bodies: their limits and their shapes."""

import base64
import re
from codecs import BOM_UTF8
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import from_json

from outlast.api.content import ClientToolsets, Input
from outlast.api.paging import in_utc
from outlast.api.problems import Problem
from outlast.engine.workflow import Json
from outlast.loop.limits import Count, Narrowing, SecondsOrZero, UsageBounds
from outlast.loop.names import PLAIN, Label, Labels, Plain, Tags
from outlast.wire import Role, RunState

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_SIGNAL_BYTES = 256 * 1024
MAX_DEPTH = 64

Moment = Annotated[datetime, Field(strict=False), AfterValidator(in_utc)]
Line = Annotated[str, Field(max_length=128, pattern=r"^[^\x00-\x1f]*$")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class RunSettings(Narrowing, Body):
    outage_timeout: SecondsOrZero | None = Field(None, description="For how long a step waits out an outage.")
    max_request_bytes: Count | None = None
    read_only: bool | None = None
    loop_guard: bool | None = None
    usage_limits: UsageBounds | None = Field(None, description="In place of all of the agent's.")
    route: Label | None = Field(None, description="One of the harness's `models`.")
    stream: bool | None = Field(None, description="Show each turn's text while it is being written.")


class LoopStart(RunSettings):
    kind: str = Field(description="The agent's name.")
    input: Input | JsonValue = Field(
        None,
        union_mode="left_to_right",
        description="For an agent, as in a steer; it is not needed to go on from a state, or with an `input_factory`."
        " For a function, any JSON that fits its parameter.",
    )
    thread_id: Plain | None = Field(None, description="Continues that thread, or begins one with that id.")
    system: str | None = Field(None, description="Further instructions. The agent must allow them.")
    history: list[Json] | None = Field(None, description="Earlier messages. The agent must allow them.")
    session: str | None = Field(None, max_length=1024)
    tenant: Plain | None = Field(None, description="Ignored when the key has a tenant.")
    context: Json | None = Field(None, description="For the agent's `deps` factory.")
    state: RunState | None = Field(None, description="An exported one. The agent must allow `history`.")
    metadata: Json | None = Field(None, description="Pydantic AI's metadata of the run.")
    guidance: dict[str, str] | None = Field(None, description="Tool descriptions. The agent must allow `system`.")
    toolset_instructions: bool | None = None
    client_toolsets: ClientToolsets | None = None
    flow_labels: Labels | None = Field(None, description="Of whatever its input and history came from.")
    tags: Tags | None = Field(None, description="To find it by. They are stored in the clear.")
    start_at: Moment | None = Field(None, description="It waits until then, for up to a year.")
    delay: timedelta | None = Field(None, strict=False, description="Or for this long: seconds, or an ISO duration.")
    rewind: Plain | None = Field(None, description="A run of the thread: what was said from it on is taken back.")
    rewind_input_id: Plain | None = Field(None, description="Or only from this steer of that run on.")

    @property
    def joins_its_thread(self) -> bool:
        return True

    @model_validator(mode="after")
    def _has_one_past(self) -> Self:
        if self.state and self.history:
            raise ValueError("send `state` or `history`, not both")
        if self.state and not re.fullmatch(PLAIN, self.state.thread_id):
            raise ValueError("`state.thread_id` is not a thread's id")
        if self.rewind and (self.state or not self.thread_id):
            raise ValueError("`rewind` needs a `thread_id`, and no `state`")
        if self.rewind_input_id and not self.rewind:
            raise ValueError("`rewind_input_id` needs `rewind`")
        return self

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.start_at and self.delay is not None:
            raise ValueError("send `start_at` or `delay`, not both")
        if self.delay and self.delay < timedelta(0):
            raise ValueError("`delay` cannot be negative")
        return self


class ForkRun(RunSettings):
    turn: Count | None = Field(None, description="The model call, from 0, to make anew. Without it, the end.")
    input: Input | None = None
    thread_id: Plain | None = Field(None, description="Of the new thread.")

    @model_validator(mode="after")
    def _has_something_to_ask(self) -> Self:
        if self.turn is None and self.input is None:
            raise ValueError("a fork needs a `turn`, an `input` or both")
        return self


class Steer(Body):
    input: Input
    input_id: Plain | None = Field(None, description="A repeat of an id changes nothing.")


class Signal(Body):
    """A decision on an approval, or a client tool's `result` or `error`."""

    decision: Literal["approve", "edit", "reject"] | None = None
    arguments: Json | None = Field(None, description="With `edit` only: all of the call's arguments.")
    reason: str | None = Field(None, description="With `reject` only. The model reads it.")
    on_behalf_of: Line | None = Field(None, description="With a `decision`: the person. History keeps it.")
    result: Any = None
    error: str | None = None

    @model_validator(mode="after")
    def _fields_fit_together(self) -> Self:
        if [self.decision is not None, "result" in self.model_fields_set, self.error is not None].count(True) != 1:
            raise ValueError("send one of `decision`, `result` and `error`")
        if (self.arguments is None) == (self.decision == "edit"):
            raise ValueError("`arguments` must come with `edit`, and with nothing else")
        if self.reason and self.decision != "reject":
            raise ValueError("`reason` comes only with `reject`")
        if self.on_behalf_of and not self.decision:
            raise ValueError("`on_behalf_of` comes only with a `decision`")
        return self

    @property
    def name(self) -> str:
        return self.decision or ("result" if self.error is None else "error")

    def stored(self) -> Json:
        if self.decision:
            return self.model_dump(exclude_none=True, exclude={"on_behalf_of", *(() if self.reason else ["reason"])})
        return {self.name: getattr(self, self.name)}


class CreateKey(Body):
    role: Role
    name: Line = ""
    groups: list[Plain] = Field([], max_length=64, description="It may decide the calls that are for these.")
    tenant: Plain | None = Field(None, description="Ignored when the key has a tenant.")


def read_body(event: Json, limit: int) -> bytes:
    text: str = event.get("body") or ""
    body = base64.b64decode(text) if event.get("isBase64Encoded") else text.encode(errors="replace")
    if len(body) > limit:
        raise Problem(413, "body_too_large", f"The body is {len(body):,} bytes; the limit is {limit:,}.")
    return body


def parse_json(body: bytes) -> Any:
    too_deep = Problem(400, "body_too_deep", f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        value = from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise Problem(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep
