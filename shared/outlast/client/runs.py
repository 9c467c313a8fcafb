"""The client's methods for runs and approvals."""

import secrets
from base64 import b64decode
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from outlast.client.connection import MAX_WAIT_SECONDS, Connection, Input, not_none, poll_timeouts, run_path
from outlast.wire import Approval, Event, EventPage, EventsLink, Retries, Run, RunSummary, Status, Steered
from outlast.wire.agents import File, FileContent
from outlast.wire.mesh import TreeNode


class Runs(Connection):
    def start(self, /, kind: str, input: Any = None, *, idempotency_key: str | None = None, **settings: Any) -> Run:
        """Start an agent or a function. `settings` are the other fields of `POST /v1/runs`, such as `thread_id`."""
        return self._start("/v1/runs", {"kind": kind, "input": input, "idempotency_key": idempotency_key, **settings})

    def fork(
        self,
        /,
        run_id: str,
        input: Input | None = None,
        *,
        turn: int | None = None,
        idempotency_key: str | None = None,
        **settings: Any,
    ) -> Run:
        """Start a new thread from a copy of the run's conversation: all of it, or what came before `turn`."""
        body = {"input": input, "turn": turn, "idempotency_key": idempotency_key, **settings}
        return self._start(run_path(run_id) + "/fork", body)

    def retry(self, /, run_id: str, **bounds: Any) -> Run:
        """Go on from the step at which the run failed or was stopped. Asking again gives the same new run."""
        return Run(**self._request("POST", run_path(run_id) + "/retry", json=to_jsonable_python(bounds)))

    def retry_all(
        self,
        /,
        *,
        kind: str | None = None,
        failure: str | None = None,
        stop: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        tenant: str | None = None,
        per_minute: int | None = None,
        dry_run: bool = False,
        **bounds: Any,
    ) -> Retries:
        """Retry all the failed runs that match or, with `stop`, the stopped ones. It returns at once."""
        filters = not_none(kind=kind, failure=failure, stop=stop, since=since, until=until, tenant=tenant)
        body = to_jsonable_python(filters | not_none(per_minute=per_minute, dry_run=dry_run) | bounds)
        return Retries(
            **self._request("POST", "/v1/retries", json=body, headers={"idempotency-key": secrets.token_hex(16)})
        )

    def retries(self, id: str) -> Retries:
        """How far a `retry_all` has got."""
        return Retries(**self._request("GET", f"/v1/retries/{quote(id, safe='')}"))

    def cancel_retries(self, id: str) -> Retries:
        return Retries(**self._request("POST", f"/v1/retries/{quote(id, safe='')}/cancel"))

    def steer(self, run_id: str, input: Input, input_id: str | None = None) -> str:
        """Add to what the user has said, before the run's next model call. Returns the input's id."""
        body = {"input": to_jsonable_python(input, bytes_mode="base64"), "input_id": input_id or secrets.token_hex(16)}
        return Steered(**self._request("POST", run_path(run_id) + "/steer", json=body)).input_id

    def get(self, run_id: str) -> Run:
        return Run(**self._request("GET", run_path(run_id)))

    def wait(self, run_id: str, timeout: float | None = None) -> Run:
        """The run, once it has ended or is suspended. Raises `TimeoutError` after `timeout` seconds."""
        for wait in poll_timeouts(timeout):
            run = Run(**self._request("GET", run_path(run_id), params={"wait": wait}))
            if run.status != "running":
                return run
        raise TimeoutError(f"Run {run_id} is still running after {timeout} s.")

    def cancel(self, run_id: str) -> Run:
        return Run(**self._request("POST", run_path(run_id) + "/cancel"))

    def runs(
        self,
        *,
        kind: str | None = None,
        status: Status | None = None,
        tenant: str | None = None,
        thread_id: str | None = None,
        purpose: str | None = None,
    ) -> Iterator[RunSummary]:
        """Newest first."""
        filters = {"kind": kind, "status": status, "tenant": tenant, "thread_id": thread_id, "purpose": purpose}
        return self._list(RunSummary, "/v1/runs", **filters)

    def messages(self, run_id: str, *, new: bool = False) -> list[dict[str, Any]]:
        """The conversation, or only this run's part, as JSON that `pydantic_ai.ModelMessagesTypeAdapter` reads."""
        return list(self._pages(run_path(run_id) + "/messages", new="true" if new else None))

    def export_state(self, run_id: str) -> dict[str, Any]:
        """JSON to pass as `state` to `start`, in this deployment or another."""
        return dict(self._request("GET", run_path(run_id) + "/state"))

    def tree(self, run_id: str) -> Iterator[TreeNode]:
        """The run and all below it, in order of starting."""
        return self._list(TreeNode, run_path(run_id) + "/tree")

    def files(self, run_id: str) -> Iterator[File]:
        """Those in the run's workspace."""
        return self._list(File, run_path(run_id) + "/files")

    def read_file(self, run_id: str, path: str) -> bytes:
        return b64decode(FileContent(**self._request("GET", run_path(run_id) + "/file", params={"path": path})).base64)

    def events(self, run_id: str, *, after: int = 0, wait: float = 0) -> Iterator[Event]:
        """The events after number `after`. If there are none yet, waits up to `wait` seconds for one."""
        path = run_path(run_id) + "/events"
        while page := self._request("GET", path, params={"after": after, "wait": wait})["events"]:
            yield from (Event(**event) for event in page)
            after, wait = page[-1]["sequence"], 0

    def stream(self, run_id: str, cursor: str | None = None) -> Iterator[Event]:
        """The events and the live text after an item's `cursor`, until the run has ended or is suspended."""
        params = {"cursor": cursor or "0.0.0.0", "wait": MAX_WAIT_SECONDS}
        while True:
            page = EventPage(**self._request("GET", run_path(run_id) + "/events", params=params))
            yield from page.events
            if page.events:
                params["cursor"] = page.events[-1].cursor
            elif page.status != "running":
                return

    def events_link(self, run_id: str) -> str:
        """A URL, good for an hour, at which a browser's `EventSource` can follow this run with no key."""
        link = EventsLink(**self._request("POST", run_path(run_id) + "/links"))
        return str(self._http.base_url).rstrip("/") + link.href

    def approvals(self, *, run_id: str | None = None, tenant: str | None = None) -> Iterator[Approval]:
        """The open approvals, oldest run first."""
        return self._list(Approval, "/v1/approvals", run_id=run_id, tenant=tenant)

    def approve(self, run_id: str, signal: str) -> None:
        self._signal(run_id, signal, {"decision": "approve"})

    def edit(self, run_id: str, signal: str, arguments: dict[str, Any]) -> None:
        """Approve the call with these arguments in place of the model's."""
        self._signal(run_id, signal, {"decision": "edit", "arguments": arguments})

    def reject(self, run_id: str, signal: str, reason: str = "") -> None:
        self._signal(run_id, signal, {"decision": "reject", "reason": reason})

    def answer(self, run_id: str, signal: str, result: object = None, *, error: str | None = None) -> None:
        """Give one of a run's `deferred` calls its result, or an error for the model to read."""
        self._signal(run_id, signal, {"result": to_jsonable_python(result)} if error is None else {"error": error})

    def _signal(self, run_id: str, signal: str, body: dict[str, Any]) -> None:
        self._request("POST", f"{run_path(run_id)}/signals/{quote(signal, safe=':')}", json=body)
