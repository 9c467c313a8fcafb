"""Take a person's decision on a gated call, or a client's result."""

from outlast import wire
from outlast.api.bodies import Signal
from outlast.api.problems import Problem
from outlast.engine import audit, waits
from outlast.engine.core import Engine
from outlast.engine.workflow import Json
from outlast.loop.state import APPROVAL, RESULT
from outlast.schemas import TooSlow, misfit


def decide(engine: Engine, wait: waits.Wait, signal: Signal, by: str) -> wire.Decided:
    if (wait.type != RESULT) != bool(signal.decision):
        wanted = "a `decision`" if wait.type != RESULT else "a `result` or an `error`"
        raise Problem(422, "wrong_kind_of_answer", f"This signal takes {wanted}.")
    answer = signal.stored()
    if not wait.closed_as:
        if signal.arguments is not None and wait.type == APPROVAL and not wait.overdue:
            question = engine.codec.decode(wait.run_id, wait.question)  # a client tool's schema is the caller's
            tool = f"`{question['tool']}`"
            check_against(question["schema"], signal.arguments, "invalid_arguments", "arguments", tool, trusted=False)
        entry = audit.entry(by, "decided", wait.tenant, run_id=wait.run_id, signal=wait.signal, decision=signal.name)
        audited = [entry] if signal.decision else []  # a client tool's result is no decision
        wait = waits.answer(engine, wait, {"decision": signal.name, "by": by}, answer, audited)
    if wait.closed_as != "wait_answered" or not wait.answer:
        raise Problem(409, "wait_closed", f"This answer came too late: {why_closed(engine, wait)}.")
    if engine.codec.decode(wait.run_id, wait.answer) != answer:
        raise Problem(409, "already_decided", f"This answer changed nothing: {why_closed(engine, wait)}.")
    return wire.Decided(run_id=wait.run_id, signal=wait.signal, decision=signal.name)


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
