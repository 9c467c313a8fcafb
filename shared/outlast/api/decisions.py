"""Take a person's decision on a gated call, or a client's result."""

from outlast import wire
from outlast.api.bodies import Signal
from outlast.api.hooks import api_hooks
from outlast.api.keys import SQL
from outlast.api.problems import Problem
from outlast.api.resolver import request
from outlast.engine import audit, history, runs, waits
from outlast.engine.core import Engine
from outlast.engine.workflow import Json
from outlast.loop.policy import unmet
from outlast.loop.state import APPROVAL, LOOP, RESULT
from outlast.schemas import TooSlow, misfit


def decide(wait: waits.Wait, signal: Signal, key: wire.Key | None) -> wire.Decided:
    """With no key, it came by a link."""
    if (wait.type != RESULT) != bool(signal.decision):
        wanted = "a `decision`" if wait.type != RESULT else "a `result` or an `error`"
        raise Problem(422, "wrong_kind_of_answer", f"This signal takes {wanted}.")
    engine, answer, by = request.engine, signal.stored(), key.id if key else "link"
    decider = _decider(wait, signal, key) if signal.decision else {}
    question = engine.codec.decode(wait.run_id, wait.question) if wait.type == APPROVAL else {}
    if needed := unmet(question, decider):
        raise Problem(403, "may_not_decide", f"This call must be decided by {needed}.")
    if not wait.closed_as:
        if signal.arguments is not None and question and not wait.overdue:
            tool = f"`{question['tool']}`"  # a client tool's schema is the caller's
            check_against(question["schema"], signal.arguments, "invalid_arguments", "arguments", tool, trusted=False)
        entry = audit.entry(by, "decided", wait.tenant, run_id=wait.run_id, signal=wait.signal, decision=signal.name)
        audited = [entry] if signal.decision else []  # a client tool's result is no decision
        wait = waits.answer(engine, wait, {"decision": signal.name, "by": by}, answer | decider, audited)
    if wait.closed_as != "wait_answered" or not wait.answer:
        raise Problem(409, "wait_closed", f"This answer came too late: {why_closed(engine, wait)}.")
    won = engine.codec.decode(wait.run_id, wait.answer)
    if {name: value for name, value in won.items() if name in ("decision", "arguments", "reason", *answer)} != answer:
        raise Problem(409, "already_decided", f"This answer changed nothing: {why_closed(engine, wait)}.")
    return wire.Decided(run_id=wait.run_id, signal=wait.signal, decision=signal.name)


def _decider(wait: waits.Wait, signal: Signal, key: wire.Key | None) -> Json:
    """It is kept with the decision, because the policy may be asked again about the call."""
    person = {"on_behalf_of": signal.on_behalf_of} if signal.on_behalf_of else {}
    if not key:
        return person
    return person | {"key_name": key.name, "groups": key.groups, "is_starter": key.id in _starters(wait.run_id)}


def _starters(run_id: str) -> set[str]:
    """The keys that started or steered it, the runs above it, or the runs that those retry or were forked from."""
    keys, seen, waiting = set[str](), set[str](), [run_id]
    while waiting:
        if (id := waiting.pop()) in seen or not (run := runs.find(request.engine, id)) or run.workflow != LOOP:
            continue
        seen.add(id)
        first = history.start_of(request.engine, id)
        senders = (sender for hooks in api_hooks() for sender in hooks.senders(run))
        steerers = (row["by"] for row in request.engine.database.all(SQL["steerers"], run_id=id))
        sources = first.get("retry_of"), (first.get("forked_from") or {}).get("run_id"), run.parent
        origins = [*filter(None, (first.get("by"), *sources, *senders, *steerers))]
        keys.update(origins)
        waiting += origins
    return keys


def why_closed(engine: Engine, wait: waits.Wait) -> str:
    if wait.closed_as == "wait_answered" and wait.answer:
        decision = engine.codec.decode(wait.run_id, wait.answer).get("decision", "answered")
        return f"the call was already decided ({decision})"
    known = {"run_ended": "the run has ended", "wait_expired": "the deadline has passed"}
    return known.get(wait.closed_as or "", "the run no longer waits for it")


def check_against(schema: Json, value: object, code: str, name: str, owner: str, *, trusted: bool = True) -> None:
    try:
        error = misfit(schema, value, trusted=trusted)
    except (TooSlow, ValueError) as cause:
        raise Problem(422, code, f"{name} was not taken: {cause}.") from None
    if error:
        raise Problem(
            422, code, f"{'.'.join(map(str, [name, *error['path']]))} does not fit {owner}: {error['message']}"
        )
