"""A Pydantic AI agent whose runs happen on a deployment."""

from collections.abc import AsyncIterator, Collection
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pydantic_ai import AgentRunResult, AgentRunResultEvent, RunContext, UserError
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.messages import AgentStreamEvent
from pydantic_ai.output import OutputDataT
from pydantic_ai.tools import AgentDepsT

from outlast.client import Client
from outlast.client.asynchronous import AsyncClient
from outlast.remote.arguments import read_arguments
from outlast.remote.following import RemoteEvents
from outlast.remote.threads import Deployed

_OURS = {
    *("kind", "input", "thread_id", "history", "state", "rewind", "rewind_input_id"),
    *("stream", "client_toolsets", "idempotency_key", "draws"),
}
MAX_TAGS = 14


class RemoteAgent(WrapperAgent[AgentDepsT, OutputDataT]):
    """`run`, `run_sync` and `run_stream_events` happen on the deployment. `agent` gives only its name and types.

    `may_decide` names the tools whose approvals the caller may decide. `settings` go into each start, as `tags` do.
    """

    def __init__(
        self,
        agent: AbstractAgent[AgentDepsT, OutputDataT],
        client: Client | AsyncClient,
        may_decide: Collection[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__(agent)
        if not agent.name:
            raise UserError("The agent needs the `name` under which it was added to the harness.")
        if ours := settings.keys() & _OURS:
            raise UserError(f"A RemoteAgent takes no `{min(ours)}`.")
        if len(settings.get("tags") or ()) > MAX_TAGS:
            raise UserError(f"A RemoteAgent takes {MAX_TAGS} `tags` at most. A chat needs the other two.")
        tools = frozenset([may_decide] if isinstance(may_decide, str) else may_decide)
        self._deployed = Deployed(client._async if isinstance(client, Client) else client, agent.name, tools, settings)

    async def __aenter__(self) -> Self:
        return self  # the deployment opens the toolsets

    async def __aexit__(self, *_: object) -> None:
        return None

    if not TYPE_CHECKING:  # which keeps the signatures that it inherits

        async def run(self, user_prompt=None, *, event_stream_handler=None, **options):
            return await self._run(user_prompt, event_stream_handler, options)

        def run_stream_events(self, user_prompt=None, **options):
            return self._events(user_prompt, options, live=True)

        def _refuse(self, *_, **__):
            return _only_local()

        iter = override = compact_history = _open_realtime_session = _resolve_realtime_session = _refuse

    def _events(self, prompt: Any, options: dict[str, Any], *, live: bool) -> RemoteEvents:
        return RemoteEvents(self._deployed, read_arguments(self.wrapped, prompt, options, live=live))

    async def _run(self, prompt: Any, handler: Any, options: dict[str, Any]) -> AgentRunResult[Any]:
        async with self._events(prompt, options, live=handler is not None) as events:

            async def without_the_result() -> AsyncIterator[AgentStreamEvent]:
                async for event in events:
                    if not isinstance(event, AgentRunResultEvent):
                        yield event

            if handler:
                no_model: Any = None
                await handler(RunContext(deps=None, model=no_model, usage=events.usage), without_the_result())
            async for _ in events:
                pass
        assert events.result
        return events.result


def _only_local() -> NoReturn:
    raise UserError(
        "That would run the agent in this process, outside its policy. A RemoteAgent has `run`, `run_sync` and"
        " `run_stream_events`. In a terminal, use `outlast run`."
    )
