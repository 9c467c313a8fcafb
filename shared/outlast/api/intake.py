"""Start a run from an SQS message or an EventBridge event, just as `POST /v1/runs` would."""

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from outlast.api.admission import kind_for
from outlast.api.bodies import parse_json
from outlast.api.problems import Problem, invalid
from outlast.api.resolver import Services, request
from outlast.api.start_routes import StartRun, start
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.wire import Key

SETTINGS = "outlast"  # a message's attribute, or a key of an event's detail, with more fields of the start
_ENVELOPE = ("id", "source", "detail-type", "time", "account", "region", "resources")


class Source(BaseModel):
    name: str  # history gives it as who started the run
    kind: str
    tenant: str | None = None
    is_rule: bool = False  # so each message's body is an event
    dead_letters_url: str = ""


def start_from(services: Services, source: Source, message: Json) -> Run:
    """`message` is a record of Lambda's SQS event. Raises what the route would."""
    attributes = {name: each.get("stringValue") for name, each in (message.get("messageAttributes") or {}).items()}
    key = Key.model_construct(id=f"source:{source.name}", name=source.name, role="caller", tenant=source.tenant)
    request.act_as(services, key, attributes.get("traceparent"))
    is_function, body = kind_for(source.kind, source.tenant).function is not None, message["body"]
    if source.is_rule:
        event = _object(parse_json(body.encode()), "An event")
        detail, id = _object(event.get("detail"), "An event's `detail`"), event.get("id")
        settings = _object(detail.pop(SETTINGS, {}), f"`detail.{SETTINGS}`")
        context = _object(settings.get("context") or {}, "`context`")
        settings["context"] = context | {"event": {name: event.get(name) for name in _ENVELOPE}}
        input = detail if is_function else to_json(detail).decode()
    else:
        settings = _object(parse_json((attributes.get(SETTINGS) or "{}").encode()), f"The attribute `{SETTINGS}`")
        input, id = parse_json(body.encode()) if is_function else body, message["messageId"]
    if fixed := settings.keys() & {"kind", "input", "tenant"}:
        raise Problem(422, "not_allowed", f"A message cannot set its run's `{min(fixed)}`.")
    # The sender's own key also holds when it sends the message again, which gives that a new id.
    once = settings.pop("idempotency_key", None)
    if not isinstance(once or id, str):
        raise Problem(422, "invalid_request", "An `idempotency_key`, or else an event's `id`, must be text.")
    if once and source.is_rule:
        del settings["context"]["event"]["id"], settings["context"]["event"]["time"]
    try:
        task = StartRun.model_validate(settings | {"kind": source.kind, "input": input})
    except ValidationError as error:
        raise invalid(error.errors()) from None
    return start(task, once or f"\0{source.name} {id}")


def _object(value: object, what: str) -> Json:
    if not isinstance(value, dict):
        raise Problem(422, "invalid_request", f"{what} must be a JSON object.")
    return value
