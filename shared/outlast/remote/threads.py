"""Find a caller's thread, and give it what the caller has said or decided."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import UserError

from outlast import wire
from outlast.bridge import messages as codec
from outlast.bridge.messages import Json
from outlast.client.asynchronous import AsyncClient
from outlast.client.connection import ApiError
from outlast.logs import logger
from outlast.remote import call_ids
from outlast.remote.arguments import Arguments, Said
from outlast.remote.call_ids import CallId
from outlast.remote.hearing import Heard, Hearing, digest

_RACES = ("run_ended", "thread_busy", "thread_taken")
_TRIES = 4
_A_FORK_INHERITS = ("tenant", "tags", "context", "session", "metadata", "client_toolsets")
_NOT_OURS = "An answer names a call that this conversation never made."
_MOVED_ON = "The user sent a new message instead."


@dataclass
class Deployed:
    client: AsyncClient
    kind: str
    may_decide: frozenset[str]
    settings: Json
    _key: wire.Key | None = None

    async def key(self) -> wire.Key:
        self._key = self._key or wire.Key(**await self.client._request("GET", "/v1/keys/self"))
        if self.may_decide and self._key.role not in ("approver", "operator"):
            raise UserError(f"`may_decide` needs a key with the role `approver`; this one has `{self._key.role}`.")
        return self._key

    async def lets_decide(self, approval: wire.Approval, run_id: str) -> bool:
        is_named = approval.run_id == run_id and approval.tool in self.may_decide and not approval.not_starter
        return is_named and {*approval.groups} <= {*(await self.key()).groups}


@dataclass(frozen=True)
class Place:
    """Where to follow a run from."""

    run_id: str
    after: int = 0
    known_through: int = 0  # the caller has had these events, which only say what is open
    is_steered: bool = False


@dataclass
class Thread:
    deployed: Deployed
    asked: Arguments
    id: str | None = None
    conversation_id: str | None = None  # the caller's name for it
    too_late: list[str] = field(default_factory=list)  # the tools whose approvals were decided otherwise
    _tenant: str | None = None
    _source: wire.Run | None = None  # of the history of a caller who named no user

    @property
    def client(self) -> AsyncClient:
        return self.deployed.client

    def lets_answer(self, tool: str, is_client_tool: bool) -> bool:
        """A browser gives the results of its own tools. That of any other is the server's word, unless it is named."""
        is_its_own = is_client_tool and tool not in self.asked.agents_own_tools
        return is_its_own or tool in self.deployed.may_decide or not self.asked.from_a_browser

    async def enter(self) -> Place:
        await self._find()
        if not self.asked.said:
            return await self._resume()
        for _ in range(_TRIES - 1):
            try:
                return await self._say()
            except ApiError as error:
                if error.code not in _RACES:
                    raise
        return await self._say()

    async def _find(self) -> None:
        asked, self._tenant = self.asked, (await self.deployed.key()).tenant or self.deployed.settings.get("tenant")
        earlier = [] if asked.conversation_id == "new" else asked.earlier[::-1]
        named = None if asked.conversation_id == "new" and not asked.from_a_browser else asked.conversation_id
        self.conversation_id = named or next(filter(None, (each.conversation_id for each in earlier)), None)
        if asked.user_id:
            self.conversation_id = self.conversation_id or str(uuid.uuid4())
            self.id = "remote_" + digest(self.deployed.kind, asked.user_id, self.conversation_id)
        elif (run_id := next(filter(None, (each.run_id for each in earlier)), "")).startswith("run_"):
            self._source = await self.client.get(run_id)
            self.id = self._source.thread_id

    async def _runs(self, **tags: str) -> list[wire.RunSummary]:
        """The newest or, with `tags`, all that have them. A key with no tenant sees other tenants' threads too."""
        found = []
        if self.id:
            async for run in self.client.runs(thread_id=self.id, tenant=self._tenant, tags=tags):
                if run.tenant == self._tenant and not run.parent_run_id:
                    found.append(run)
                    if not tags:
                        break
        return found

    async def _say(self) -> Place:
        last = next(iter(await self._runs()), None)
        hearing = Hearing(self.client, self.asked, self.conversation_id, self._runs)
        heard = await hearing.places(last)
        *unanswered, said = await hearing.unheard()
        # A browser keeps a message that was refused, which must not keep out all later ones.
        largest = max(unanswered, key=lambda each: len(str(each.content)), default=None)
        for others in (unanswered, [each for each in unanswered if each is not largest])[: len(unanswered)]:
            try:
                return await self._send(_joined([*others, said]), last, hearing, heard)
            except ApiError as error:
                if error.status not in (413, 422) or not said.id:
                    raise
                logger.warning("a remote agent left out an earlier message", extra={"code": error.code})
        return await self._send(said.content, last, hearing, heard)

    async def _send(self, input: Any, last: wire.RunSummary | None, hearing: Hearing, heard: list[Heard]) -> Place:
        start, tags = self.deployed.settings | self.asked.start, hearing.tags
        if self._source and last and last.run_id != self._source.run_id:
            settings = {name: value for name, value in start.items() if name not in _A_FORK_INHERITS}
            return Place((await self.client.fork(self._source.run_id, input, **settings)).run_id)
        if last and not last.ended_at:
            if tags and tags.items() <= last.tags.items():
                return Place(last.run_id)
            if not heard or Heard(last.run_id, hearing.input_id) in heard:
                return await self._steer(last, input, hearing.input_id)
            if all(each.run_id != last.run_id for each in heard):  # it may be a tab that knows nothing of that run
                raise UserError("A later message is still being answered. Change that one, or wait for its answer.")
            await self.client.cancel(last.run_id)
        start |= {"thread_id": self.id, "tags": self.deployed.settings.get("tags", {}) | tags}
        if heard:
            start |= {"rewind": heard[0].run_id, "rewind_input_id": heard[0].input_id}
        elif self.asked.earlier and not (last or self.asked.from_a_browser):  # whose copy is forged, or was erased
            start["history"] = codec.dump(self.asked.earlier)
        once = digest(self.id, last and last.run_id, tags) if tags else None  # for a request sent twice at once
        return Place((await self.client.start(self.deployed.kind, input, idempotency_key=once, **start)).run_id)

    async def _steer(self, last: wire.RunSummary, input: Any, input_id: str | None) -> Place:
        """The message is in before anything lets the run go on."""
        await self.client.steer(last.run_id, input, input_id)
        await self._answer(newest_of=last.run_id)
        run, person = await self.client.get(last.run_id), self.asked.user_id
        for approval in run.approvals:
            if await self.deployed.lets_decide(approval, run.run_id):
                await self._signal(
                    run.run_id, approval.signal, {"decision": "reject", "reason": _MOVED_ON, "on_behalf_of": person}
                )
        for call in run.deferred:
            if (
                call.run_id == run.run_id
                and call.position is not None
                and self.lets_answer(call.tool, call.is_client_tool)
            ):
                await self._signal(run.run_id, call.signal, {"error": _MOVED_ON})
        return Place(last.run_id, known_through=last.last_sequence, is_steered=True)

    async def _resume(self) -> Place:
        if round := await self._answer():
            return Place(round.run_id, round.turn - 1, round.turn)
        if not (runs := await self._runs()):
            raise UserError("There is no message to send, and no run in this conversation to go on with.")
        return Place(runs[0].run_id)

    async def _answer(self, newest_of: str | None = None) -> CallId | None:
        """Send what the caller has for the latest round that it knows of, and give a call of that round."""
        asked = self.asked
        if newest_of is None and not all(map(call_ids.parse, asked.decisions)):
            raise UserError(_NOT_OURS)
        shown = [
            call.tool_call_id for each in asked.earlier[-1:] if each.kind == "response" for call in each.tool_calls
        ]
        known = filter(None, map(call_ids.parse, (*asked.decisions, *asked.results, *shown)))
        if not (round := max(known, default=None)) or newest_of not in (None, round.run_id):
            return None
        await self._check_it_is_ours(round.run_id)
        signals = []
        async for event in self.client.events(round.run_id, after=round.turn):
            if event.type == "turn_completed":
                break
            fields = event.model_extra or {}
            id = str(round._replace(position=fields.get("position", -1)))
            if event.type == "approval_requested" and id in asked.decisions:
                if fields["tool"] not in self.deployed.may_decide:
                    raise UserError(f"Someone else must decide on `{fields['tool']}`: it is not in `may_decide`.")
                signals.append((fields["signal"], asked.decisions[id], fields["tool"]))
            elif event.type == "result_requested" and id in asked.results:
                if not self.lets_answer(fields["tool"], fields.get("is_client_tool", False)):
                    raise UserError(f"Someone else must answer `{fields['tool']}`: it is not in `may_decide`.")
                signals.append((fields["signal"], asked.results[id], fields["tool"]))
        for signal, body, tool in signals:
            if not await self._signal(round.run_id, signal, body) and (newest_of is None and "decision" in body):
                self.too_late.append(tool)
        return round

    async def _check_it_is_ours(self, run_id: str) -> None:
        """Another user's run looks exactly like one that does not exist."""
        try:
            run = await self.client.get(run_id)
        except ApiError as error:
            if error.status != 404:
                raise
        else:
            if (run.thread_id, run.tenant) == (self.id, self._tenant):
                return
        raise UserError(_NOT_OURS)

    async def _signal(self, run_id: str, signal: str, body: Json) -> bool:
        """False if it came too late."""
        try:
            await self.client._signal(run_id, signal, body)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True


def _joined(said: list[Said]) -> Any:
    return [item for each in said for item in (each.content if isinstance(each.content, list) else [each.content])]
