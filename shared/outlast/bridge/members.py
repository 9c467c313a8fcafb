"""Look inside an agent or a model: at its prompt, its tools, and the models that really send requests."""

from collections.abc import Iterator
from copy import copy
from typing import Any, cast

from pydantic_ai import AbstractToolset, ExternalToolset, FunctionToolset, WrapperToolset
from pydantic_ai.agent import AbstractAgent, _AgentFunctionToolset
from pydantic_ai.capabilities import ResolveModelId, SelectModel
from pydantic_ai.models import Model
from pydantic_ai.models.concurrency import ConcurrencyLimitedModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel


def members(model: Model) -> Iterator[Model]:
    if isinstance(model, FallbackModel):
        for member in model.models:
            yield from members(member)
    elif isinstance(model, WrapperModel):
        yield from members(model.wrapped)
    else:
        yield model


def model_selection(agent: AbstractAgent[Any, Any], model: Any) -> dict[str, Any]:
    """Keywords for another `Agent` to use `model`, or else this one's. A name means what it means to this one."""
    theirs = agent.root_capability

    async def resolve(context: Any, name: str) -> Model | None:
        return await theirs.resolve_model_id(context, model_id=name)

    selected = theirs.get_model()
    capabilities: list[Any] = [ResolveModelId(resolve)] if theirs.has_resolve_model_id else []
    if model is None and callable(selected):
        return {"model": agent.model, "capabilities": [*capabilities, SelectModel(selected)]}
    return {"model": model or selected or agent.model, "capabilities": capabilities}


def toolsets_in(agent: AbstractAgent[Any, Any]) -> list[AbstractToolset[Any]]:
    """Those at the leaves."""
    leaves: list[AbstractToolset[Any]] = []
    for toolset in agent.toolsets:
        toolset.apply(leaves.append)
    return leaves


def tool_names(agent: AbstractAgent[Any, Any]) -> list[str] | None:
    """None if some are only known at run time."""
    leaves = toolsets_in(agent)
    functions = [leaf for leaf in leaves if isinstance(leaf, FunctionToolset)]
    renamed = any(isinstance(toolset, WrapperToolset) for toolset in agent.toolsets)
    return None if renamed or leaves != functions else sorted(name for leaf in functions for name in leaf.tools)


def has_only_plain_toolsets(agent: AbstractAgent[Any, Any]) -> bool:
    """They are the same for every run, and opening them does nothing."""
    return all(type(each) in (FunctionToolset, _AgentFunctionToolset, ExternalToolset) for each in agent.toolsets)


def can_share_a_process(agent: AbstractAgent[Any, Any]) -> bool:
    """Not with a limiter, at which runs would queue, nor with a session, which is kept for one tenant at a time."""
    holds_no_session = all(isinstance(leaf, FunctionToolset | ExternalToolset) for leaf in toolsets_in(agent))
    limits_its_model = isinstance(agent.model, ConcurrencyLimitedModel)
    return holds_no_session and not (limits_its_model or getattr(agent, "_concurrency_limiter", None))


def read_only_tool_names(agent: AbstractAgent[Any, Any]) -> list[str]:
    """Those that are known to be, before any run."""
    return sorted(
        name
        for toolset in agent.toolsets
        if isinstance(toolset, FunctionToolset)
        for name, tool in toolset.tools.items()
        if (tool.metadata or {}).get("effect") == "read_only" and not tool.prepare
    )


def prompt_of(agent: Any) -> str:
    """The parts that are plain text."""
    parts = [
        *getattr(agent, "_system_prompts", ()),
        *(each.instruction for each in getattr(agent, "_instructions", ())),
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str))


def without_prompt(agent: AbstractAgent[Any, Any]) -> AbstractAgent[Any, Any]:
    """What its capabilities and toolsets add is kept."""
    bare: Any = copy(agent)
    bare._instructions, bare._system_prompts = [], ()
    bare._system_prompt_functions, bare._system_prompt_dynamic_functions = [], {}
    return cast(AbstractAgent[Any, Any], bare)


def compacts_history(agent: AbstractAgent[Any, Any]) -> bool:
    return agent.root_capability._has_compact_history
