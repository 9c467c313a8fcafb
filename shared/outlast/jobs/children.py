"""A job's child: read the task that was planned for it, and keep it to the effects that it may have."""

from dataclasses import replace

from pydantic_ai import ToolDefinition

from outlast.engine import history
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.policy import Deny, Verdict
from outlast.loop.step import Proceed, Step
from outlast.loop.tools import effect_of

_HARMLESS = ("delegate", "load_skill")  # a delegate is confined in its turn
_LASTING = ("memory", "schedule_followup")


def read_the_plan(step: Step, proceed: Proceed) -> list[Outcome]:
    facts = step.state.facts
    if "planned_at" in facts and "salt" not in step.transcript.task:
        task = _planned_task(step)
        step.transcript = replace(step.transcript, task=step.transcript.task | task)  # it may call for other setups
        step.setups.append(lambda step, setup: setup.task.update(task))
    if "effects" in facts:
        off = ["deliver", "episodes", "workspace", "sandbox"] + ["memory", "followups"] * ("draw" in facts)
        off += ["context_reset"] * ("internal" not in facts["effects"])
        changes = dict.fromkeys(off) | {"parallel_children": 0}
        step.definition = replace(step.definition, profile=step.profile.model_copy(update=changes))
        step.judges.append(lambda name, tool, verdict, nested: _confined(step, tool, verdict))
    return [*map(_unanswered, proceed())] if "probe" in facts else proceed()


def _planned_task(step: Step) -> Json:
    run = step.claim.run
    _, planned = history.event_at(step.engine, run.parent or "", step.state.facts["planned_at"])
    return {**planned["shared"], **planned["tasks"][run.id.rpartition(":")[2]]}


def _confined(step: Step, tool: ToolDefinition | None, verdict: Verdict) -> Verdict:
    facts = step.state.facts
    if tool is None or tool.name in step.opening.toolbox.ours.intersection(_HARMLESS):
        return verdict
    if effect_of(tool) not in facts["effects"] or (tool.name in _LASTING and "probe" in facts):
        what = "probe" if "probe" in facts else "draw"
        return Deny(f"{what}_effect_refused: a {what} cannot call `{tool.name}` ({effect_of(tool)}).")
    return verdict


def ask_nobody(step: Step, proceed: Proceed) -> list[Outcome]:
    """It comes after every feature that can make a call wait."""

    def judge(name: str, tool: ToolDefinition | None, verdict: Verdict, nested: bool) -> Verdict:
        waits = verdict == "ask" or (tool and tool.kind == "external")
        return Deny("Not run: nobody answers a probe.") if waits else verdict

    if "probe" in step.state.facts:
        step.judges.append(judge)
    return proceed()


def _unanswered(outcome: Outcome) -> Outcome:
    """A tool may also ask from inside its body."""
    if outcome.type not in ("approval_requested", "result_requested"):
        return outcome
    return Outcome("call_unanswered", {"position": outcome.data["position"]})
