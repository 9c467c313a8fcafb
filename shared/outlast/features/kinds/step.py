"""Run under an overlay. One that is started over HTTP is given it; an op or a delegate reads the active one."""

from dataclasses import replace

from outlast.bridge.members import without_prompt
from outlast.engine.workflow import Json
from outlast.features.agents import AgentFacts
from outlast.features.kinds import OverlayFacts, OverlayTask, versions
from outlast.features.kinds.overlay import Overlay
from outlast.features.kinds.policies import Unreadable
from outlast.features.mesh import MeshFacts
from outlast.harness import manifest_of
from outlast.loop.hooks import Offered, Prepared, Resolved, StepHooks
from outlast.loop.step import Step, failure
from outlast.loop.stored import LoopFacts


class ApplyTheOverlay(StepHooks):
    newly_read: Overlay | None = None

    def resolve(self, step: Step) -> Resolved | None:
        is_delegate = MeshFacts.of(step.facts).delegated
        if step.state.prepared or not (is_delegate or AgentFacts.of(step.facts).op):
            return _under(overlay, step) if (overlay := _overlay_of(step)) else None
        kind = step.claim.run.kind
        facts: Json = {}
        try:
            if not (active := versions.active(step.engine, kind)).version:
                return None
            facts |= OverlayFacts(profile_version=active.version)
            if is_delegate and active.overlay.model:  # in place of the one that its parent gave it
                facts |= LoopFacts(route=active.overlay.model)
            versions.check(step.engine, manifest_of(step.harness), kind, active.overlay)
        except (ValueError, Unreadable) as error:
            version = OverlayFacts.of(facts).profile_version or "that is active"
            why = f"The overlay {version} can no longer be used: {error}."
            return Resolved(facts=facts, end=failure("turn_failed", "invalid_overlay", why))
        self.newly_read = active.overlay
        return replace(_under(active.overlay, step), facts=facts)

    def prepare(self, step: Step) -> Prepared | None:
        if not (overlay := self.newly_read):
            return None
        narrowings = [overlay.own_bounds] if MeshFacts.of(step.facts).delegated else []  # an op's are its profile's
        return Prepared(task=OverlayTask(overlay=overlay.parts), narrowings=narrowings)

    def offer(self, step: Step) -> Offered | None:
        if not (overlay := _overlay_of(step)):
            return None
        guardrails = overlay.guardrails and f"## Guardrails\n{overlay.guardrails}"
        return Offered(prompt=[text for text in (overlay.system, guardrails) if text])


def _overlay_of(step: Step) -> Overlay | None:
    return Overlay.read(parts) if (parts := OverlayTask.of(step.task).overlay) else None


def _under(overlay: Overlay, step: Step) -> Resolved:
    changes = {"guidance": step.profile.guidance | (overlay.tool_guidance or {}), **overlay.own_bounds}
    changes |= {name: new for name, new in (("skills", overlay.skills), ("route", overlay.model)) if new is not None}
    return Resolved(profile=changes, agent=without_prompt(step.definition.agent) if overlay.system else None)
