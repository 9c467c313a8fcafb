"""Follow one call of a remote agent to its result."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Self, TypeAlias

from pydantic_ai import AgentRunResult, AgentRunResultEvent, DeferredToolRequests, RunUsage, UsageLimitExceeded
from pydantic_ai.exceptions import AgentRunError, RunCancelled, RunTimedOut
from pydantic_ai.messages import AgentStreamEvent, DeferredToolRequestsEvent, ModelMessage, ToolReturnPart

from outlast import typed, wire
from outlast.bridge import messages as codec
from outlast.bridge.adapters import Waiting
from outlast.bridge.results import result_with
from outlast.client.connection import ApiError
from outlast.logs import logger
from outlast.remote.arguments import Arguments
from outlast.remote.threads import Deployed, Place, Thread
from outlast.remote.translation import Translation

Event: TypeAlias = AgentStreamEvent | AgentRunResultEvent[Any]
CANCEL_POLL_SECONDS = 0.05  # a cancellation token has no public callback


class RemoteEvents:
    """What `run_stream_events` gives. Leaving it early leaves the run going: only a cancel or a timeout ends that."""

    def __init__(self, deployed: Deployed, asked: Arguments) -> None:
        self._deployed, self._asked, self._thread = deployed, asked, Thread(deployed, asked)
        self._events = self._follow_plainly()
        self._translation: Translation | None = None
        self._is_cancelled, self._deadline = False, time.monotonic() + (asked.timeout or float("inf"))
        self.result: AgentRunResult[Any] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._events.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._events)

    def cancel(self) -> None:
        self._is_cancelled = True

    def new_messages(self) -> list[ModelMessage]:
        """Until there is a result, as its events have told them."""
        return self.result.new_messages() if self.result else [*(self._translation.shown if self._translation else ())]

    def all_messages(self) -> list[ModelMessage]:
        return self.result.all_messages() if self.result else [*self._asked.history, *self.new_messages()]

    @property
    def usage(self) -> RunUsage:
        return self._translation.usage if self._translation and not self.result else self._asked.usage

    async def _follow_plainly(self) -> AsyncGenerator[Event]:
        """An adapter sends an error's text to the browser, and keeps no record of it."""
        try:
            async with aclosing(self._follow()) as events:
                async for event in events:
                    yield event
        except ApiError as error:
            if self._asked.from_a_browser:
                logger.warning("a remote agent's request failed", extra={"status": error.status, "code": error.code})
                error.args = (f"The agent cannot answer just now ({error.code}).",)
            raise

    async def _follow(self) -> AsyncGenerator[Event]:
        if self._must_stop:
            raise RunCancelled("The agent run was cancelled.")
        client, place = self._deployed.client, await self._thread.enter()
        translation = self._translation = Translation(self._asked, place)
        cursor, seen, watcher = f"{place.after}.0.0.0", place.after, asyncio.create_task(self._watch(place.run_id))
        try:
            while True:
                async for item in client.stream(place.run_id, cursor, full=True):
                    cursor = item.cursor
                    if item.run_id == place.run_id:
                        seen = item.sequence
                        for event in translation.of(item):
                            yield event
                    if self._must_stop:
                        await watcher
                run = await client.get(place.run_id)
                if run.status != "running" and run.last_sequence <= seen:
                    break
        finally:
            await watcher if self._must_stop else watcher.cancel()
        for last in await self._ending(await client.get(run.run_id) if self._must_stop else run, place, translation):
            yield last

    @property
    def _must_stop(self) -> bool:
        token = self._asked.token
        return self._is_cancelled or bool(token and token.cancelled) or time.monotonic() >= self._deadline

    async def _watch(self, run_id: str) -> None:
        while not self._must_stop:
            await asyncio.sleep(CANCEL_POLL_SECONDS)
        await self._deployed.client.cancel(run_id)

    async def _ending(self, run: wire.Run, place: Place, translation: Translation) -> Iterator[Event]:
        messages = codec.load(await self._deployed.client.messages(run.run_id))
        conversation_id = self._thread.conversation_id or run.thread_id
        for message in messages:
            message.conversation_id = conversation_id
        self._asked.usage.incr(translation.usage)
        recorded = {"messages": messages, "usage": self._asked.usage, "run_id": run.run_id}
        recorded |= {"conversation_id": conversation_id, "new_message_index": _first_new(messages, place, translation)}
        if run.status == "suspended":
            output, events = await self._requests(run, messages, translation)
            result = result_with(output, **recorded)
        elif run.status == "completed":
            last = messages[-1].parts
            tool = next((part.tool_name for part in last if isinstance(part, ToolReturnPart)), None)
            output = typed.read_output(run.output, dict(run.output_type or {}) or None, self._asked.output_type)
            result, events = (
                result_with(output, **recorded, output_tool_name=tool),
                [*translation.ending(messages, tool)],
            )
        else:
            raise self._error(run, recorded)
        return self._last_events(events, result)

    def _last_events(self, events: list[AgentStreamEvent], result: AgentRunResult[Any]) -> Iterator[Event]:
        yield from events
        if tools := self._thread.too_late:  # after the events, which show what did happen
            raise AgentRunError(f"Your decision on `{tools[0]}` came too late, and changed nothing.")
        self.result = result
        yield AgentRunResultEvent(result)

    async def _requests(
        self, run: wire.Run, messages: list[ModelMessage], translation: Translation
    ) -> tuple[DeferredToolRequests, list[AgentStreamEvent]]:
        """A browser is shown no buttons for what its user may not decide."""
        requests, told = DeferredToolRequests(), []
        waits = {wait.position: wait for wait in (*run.approvals, *run.deferred) if wait.run_id == run.run_id}
        theirs = [call for call in run.deferred if self._thread.lets_answer(call.tool, call.is_client_tool)]
        for position, call in enumerate(translation.calls):
            wait, id = waits.get(position), call.part.tool_call_id
            if wait or (call.is_called and not call.is_answered):
                is_asked = wait in run.approvals and (
                    not self._asked.from_a_browser or await self._deployed.lets_decide(wait, run.run_id)
                )
                (requests.approvals if is_asked else requests.calls).append(call.part)
            if wait and wait.metadata and (is_asked or not self._asked.from_a_browser or wait in theirs):
                requests.metadata[id] = wait.metadata
        ours = {call.model_id: call.part.tool_call_id for call in translation.calls}
        for part in messages[-1].parts if messages else ():
            if part.part_kind == "tool-call":
                part.tool_call_id = ours.get(part.tool_call_id, part.tool_call_id)
        for approval in run.approvals:
            may_decide = await self._deployed.lets_decide(approval, run.run_id)
            told.append(
                {"tool": approval.tool, "may_decide": may_decide, "reason": approval.reason if may_decide else None}
            )
        told += [
            {"tool": call.tool, "may_decide": False, "reason": None} for call in run.deferred if call not in theirs
        ]
        waiting = [Waiting(approvals=told)] if told and self._asked.from_a_browser else []
        return requests, [*waiting, DeferredToolRequestsEvent(requests)]

    def _error(self, run: wire.Run, recorded: dict[str, Any]) -> Exception:
        if run.status == "cancelled":
            is_late = time.monotonic() >= self._deadline
            return (RunTimedOut if is_late else RunCancelled)(
                f"The agent run {'timed out' if is_late else 'was cancelled'}.", **recorded
            )
        if run.stop == "usage_limit":
            return UsageLimitExceeded("The run has reached one of its usage limits.")
        error = wire.RunNotCompleted(run)
        error.args = (f"The run is {run.status} ({run.failure.code if run.failure else run.stop}).",)
        return error


def _first_new(messages: list[ModelMessage], place: Place, translation: Translation) -> int:
    """A call that goes on with a run is given only what has come since."""
    first = next((at for at, message in enumerate(messages) if message.run_id == place.run_id), len(messages))
    responses = [at for at, message in enumerate(messages) if message.kind == "response" and at >= first]
    earlier = responses[: len(responses) - translation.responses] if place.known_through else []
    return earlier[-1] + 1 if earlier else first
