"""What a call of a remote agent asks for. What the deployment could not honour is refused."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pydantic_ai import (
    CancellationToken,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    ModelRetry,
    RunUsage,
    ToolApproved,
    ToolDenied,
    ToolReturn,
    UserError,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelRequest, SystemPromptPart, ToolReturnPart, UserPromptPart

from outlast import typed
from outlast.bridge.adapters import is_an_adapters, message_id, visibility_in
from outlast.bridge.importing import export_prompt
from outlast.bridge.messages import Json
from outlast.bridge.submissions import output_types

MAX_USER_ID = 128
_HONOURED = {
    *("message_history", "deferred_tool_results", "conversation_id", "user_id", "output_type", "infer_name"),
    *("usage_limits", "usage", "metadata", "toolsets", "capabilities", "cancellation_token", "timeout"),
}


@dataclass(frozen=True)
class Said:
    content: Any  # as a start's `input`
    id: str | None  # the browser's. An adapter gives messages in a row the id of the last.
    place: int  # among all that the user has said


@dataclass(frozen=True, kw_only=True)
class Arguments:
    history: list[ModelMessage]  # the caller's copy, with its new messages
    earlier: list[ModelMessage]  # and without them
    said: list[Said]
    prompts_before: list[UserPromptPart]
    decisions: dict[str, Json]  # as signals, by the call's id
    results: dict[str, Json]
    conversation_id: str | None
    user_id: str | None
    from_a_browser: bool
    agents_own_tools: set[str]  # of those that travel as client tools
    start: Json  # more of its fields
    output_type: Any
    usage: RunUsage
    token: CancellationToken | None
    timeout: float | None
    ui_options: Json


def read_arguments(agent: AbstractAgent[Any, Any], prompt: Any, options: Json, *, live: bool) -> Arguments:
    _refuse_the_rest(agent, options)
    history, capabilities = [*(options.get("message_history") or ())], options.get("capabilities") or ()
    conversation_id, user_id = options.get("conversation_id"), options.get("user_id")
    from_a_browser = bool(capabilities) or any(map(message_id, history))
    if not user_id and (from_a_browser or conversation_id not in (None, "new")):
        raise UserError("A `conversation_id` needs a `user_id`, or anyone who knew it could read and decide its runs.")
    if user_id and (len(user_id) > MAX_USER_ID or not user_id.isprintable()):
        raise UserError(f"A `user_id` must be one line of {MAX_USER_ID} characters at most.")

    # What the deployment has recorded has a `run_id`. Its copy of that is the one that counts.
    new = [*takewhile(lambda message: message.kind == "request" and not message.run_id, reversed(history))][::-1]
    parts = [(part, message_id(message)) for message in new for part in message.parts]
    if any(isinstance(part, SystemPromptPart) for part, _ in parts):
        raise UserError("A RemoteAgent takes no system prompt from its caller. Set it on the agent that you deploy.")
    earlier = history[: len(history) - len(new)]
    prompts = [(part.content, id) for part, id in parts if isinstance(part, UserPromptPart)]
    prompts += [(prompt, None)] if prompt else []
    if prompts and not prompts[-1][0]:
        raise UserError("The message is empty.")
    before = [part for message in earlier for part in message.parts if isinstance(part, UserPromptPart)]
    given: DeferredToolResults = options.get("deferred_tool_results") or DeferredToolResults()
    results = {part.tool_call_id: part for part, _ in parts if isinstance(part, ToolReturnPart)} | given.calls
    return Arguments(
        history=history + ([ModelRequest([UserPromptPart(prompt)])] if prompt else []),
        earlier=earlier,
        said=[Said(export_prompt(text), id, place) for place, (text, id) in enumerate(prompts, len(before)) if text],
        prompts_before=before,
        decisions={id: _decision(each, given.answered_by.get(id) or user_id) for id, each in given.approvals.items()},
        results={id: _result(each) for id, each in results.items()},
        conversation_id=conversation_id,
        user_id=user_id,
        from_a_browser=from_a_browser,
        agents_own_tools={
            tool.name for each in agent.toolsets if isinstance(each, ExternalToolset) for tool in each.tool_defs
        },
        start=_start(agent, options) | {"stream": live},
        output_type=typed.union_of(output_types(agent)),
        usage=options.get("usage") or RunUsage(),
        token=options.get("cancellation_token"),
        timeout=options.get("timeout"),
        ui_options=visibility_in(capabilities),
    )


def _refuse_the_rest(agent: AbstractAgent[Any, Any], options: Json) -> None:
    refused = [name for name, value in options.items() if name not in _HONOURED and value not in (None, False, [], ())]
    cannot_travel = {
        "capabilities": not all(map(is_an_adapters, options.get("capabilities") or ())),
        "toolsets": not all(isinstance(each, ExternalToolset) for each in options.get("toolsets") or ()),
        "metadata": callable(options.get("metadata")),
        "output_type": [*_flat(options.get("output_type") or agent.output_type)] != [*_flat(agent.output_type)],
    }
    if refused := refused + [name for name, is_refused in cannot_travel.items() if is_refused]:
        advice = "Give `harness.add` a factory, and pass `context=`." if "deps" in refused else "Set it on the agent."
        raise UserError(
            f"A RemoteAgent cannot take `{'deps' if 'deps' in refused else refused[0]}` to the deployment. {advice}"
        )


def _flat(spec: Any) -> Iterator[Any]:
    if isinstance(spec, Sequence):
        yield from (each for member in spec for each in _flat(member))
    elif spec is not DeferredToolRequests:
        yield spec


def _start(agent: AbstractAgent[Any, Any], options: Json) -> Json:
    limits, start = (
        options.get("usage_limits"),
        {"metadata": options.get("metadata"), "session": options.get("user_id")},
    )
    start["usage_limits"] = limits and vars(limits)
    if toolsets := options.get("toolsets"):  # they replace the agent's own, so those go along
        fields = ("name", "description", "parameters_json_schema", "metadata")
        start["client_toolsets"] = [
            [{name: getattr(tool, name) for name in fields} | _schema(tool) for tool in toolset.tool_defs]
            for toolset in (*agent.toolsets, *toolsets)
            if isinstance(toolset, ExternalToolset)
        ]
    return {name: value for name, value in start.items() if value is not None}


def _schema(tool: Any) -> Json:
    return {"parameters_json_schema": {"type": "object"} | tool.parameters_json_schema}


def _decision(given: object, person: str | None) -> Json:
    by = {"on_behalf_of": person} if person else {}
    match given:
        case ToolApproved(override_args=dict(arguments)):
            return {"decision": "edit", "arguments": arguments, **by}
        case True | ToolApproved():
            return {"decision": "approve", **by}
        case ToolDenied(message=reason):
            return {"decision": "reject", "reason": reason, **by}
        case False:
            return {"decision": "reject", **by}
    raise UserError(f"An approval must be True, False, `ToolApproved` or `ToolDenied`, not a {type(given).__name__}.")


def _result(given: object) -> Json:
    match given:
        case ToolFailed() | ModelRetry():
            return {"error": given.message}
        case ToolReturnPart(outcome="success", content=value) | ToolReturn(return_value=value):
            return {"result": typed.jsonable(value)}
        case ToolReturnPart():
            return {"error": given.model_response_str(wrap_if_error=False)}
    return {"result": typed.jsonable(given)}
