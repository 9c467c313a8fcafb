"""Run under an overlay. One that is started over HTTP is given it; an op or a delegate reads the active one."""

from dataclasses import replace

from outlast.bridge.members import without_prompt
from outlast.engine.worker import Outcome
from outlast.kinds import versions
from outlast.kinds.overlay import Overlay
from outlast.kinds.policies import Unreadable
from outlast.loop.harness import manifest_of
from outlast.loop.step import Proceed, Setup, Step, failure


def apply_the_overlay(step: Step, proceed: Proceed) -> list[Outcome]:
    facts, parts = step.state.facts, step.transcript.task.get("overlay")
    if not step.state.prepared and facts.keys() & {"op", "delegated"}:
        try:
            parts = _read_the_active_one(step)
        except (ValueError, Unreadable) as error:
            version = step.facts.get("profile_version", "that is active")
            return [failure("turn_failed", "invalid_overlay", f"The overlay {version} can no longer be used: {error}.")]
    if not parts:
        return proceed()
    overlay, theirs = Overlay.model_validate(parts, extra="ignore"), step.definition
    changes = {"guidance": theirs.profile.guidance | (overlay.tool_guidance or {}), **overlay.own_bounds}
    changes |= {
        name: value for name, value in (("skills", overlay.skills), ("route", overlay.model)) if value is not None
    }
    agent = without_prompt(theirs.agent) if overlay.system else theirs.agent
    step.definition = replace(theirs, agent=agent, profile=theirs.profile.model_copy(update=changes))
    step.prompt += filter(None, [overlay.system, overlay.guardrails and f"## Guardrails\n{overlay.guardrails}"])
    return proceed()


def _read_the_active_one(step: Step) -> dict[str, object] | None:
    active = versions.active(step.engine, step.claim.run.kind)
    if not active.version:
        return None
    step.facts["profile_version"] = active.version
    if "delegated" in step.state.facts and active.overlay.model:  # in place of the one that its parent gave it
        step.facts["route"] = active.overlay.model
    versions.check(step.engine, manifest_of(step.harness), step.claim.run.kind, active.overlay)

    def record(step: Step, setup: Setup) -> None:
        setup.task["overlay"] = active.overlay.parts
        if "delegated" in step.state.facts:  # an op's limits come from its profile
            setup.limits = setup.limits.at_most(active.overlay.own_bounds)

    step.last_setups.append(record)
    return active.overlay.parts
