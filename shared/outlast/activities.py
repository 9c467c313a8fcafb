"""Every activity, and the features that join a step, as the engine's worker sees them."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from weakref import WeakKeyDictionary

from outlast.agents.consolidation import add_episode, run_as_pass
from outlast.agents.delivery import deliver, note_what_to_deliver
from outlast.agents.followups import offer_followups
from outlast.agents.ops import run_as_op
from outlast.bridge.warm import WarmMessages
from outlast.engine.codec import CorruptHistory
from outlast.engine.core import Engine
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Hook
from outlast.jobs.children import ask_nobody, read_the_plan
from outlast.jobs.planning import plan
from outlast.logs import log_error
from outlast.loop import notify
from outlast.loop.call import make_call
from outlast.loop.harness import Harness, definition_of
from outlast.loop.reset import reset_context
from outlast.loop.runner import Runner
from outlast.loop.shortening import shorten
from outlast.loop.skills import offer_skills
from outlast.loop.step import Feature, Proceed, Step, failure
from outlast.loop.tracing import step_span
from outlast.loop.transcript import Transcript, Transcripts
from outlast.loop.turn import take_turn
from outlast.loop.worksite import Worksite
from outlast.memory.tool import offer_memory
from outlast.mesh.authority import join_the_mesh, keep_to_the_mandate
from outlast.mesh.delegation import offer_delegation
from outlast.mesh.flow_rules import apply_flow_rules
from outlast.mesh.peers import ask_peer
from outlast.refine.evaluating import plan_evaluation
from outlast.refine.overlaying import apply_the_overlay
from outlast.refine.refining import plan_refinement
from outlast.refine.replay import begin_as_the_source_did, replay_tools
from outlast.refine.stages import run_as_stage
from outlast.sampling.check import hold_back_the_answer, pass_on_the_rejection
from outlast.sampling.draws import plan_sample
from outlast.sampling.scoring import run_as_score
from outlast.spend.cache import reuse_answers
from outlast.spend.meter import meter_spend, settlement
from outlast.workspace.mounting import offer_workspace

# Outermost first. Those that replace the agent come before any that adds to it.
FEATURES: tuple[Feature, ...] = (
    meter_spend,
    run_as_score,
    apply_the_overlay,
    read_the_plan,
    begin_as_the_source_did,
    join_the_mesh,
    run_as_pass,
    run_as_stage,
    reuse_answers,
    run_as_op,
    keep_to_the_mandate,
    offer_delegation,
    apply_flow_rules,
    offer_followups,
    offer_memory,
    offer_workspace,
    note_what_to_deliver,
    hold_back_the_answer,
    offer_skills,
    shorten,
    reset_context,
    ask_nobody,
    replay_tools,
)
PLANNERS = {"sample": plan_sample, "evaluate": plan_evaluation, "refine": plan_refinement}
# The activities that open no agent.
ERRANDS: dict[str, Callable[[Worksite, Claim], list[Outcome]]] = {
    "notify": lambda site, claim: notify.notify(site.engine, site.webhook, claim),
    "deliver": deliver,
    "episode": add_episode,
    "ask_peer": ask_peer,
    "rejection": pass_on_the_rejection,
    "plan": partial(plan, PLANNERS),
}


class AgentActivities:
    def __init__(self, engine: Engine, harness: Harness, webhook: notify.Webhook | None) -> None:
        self._site = Worksite(engine, harness, webhook, Runner(), Transcripts(engine))
        self._warm: WeakKeyDictionary[Transcript, WarmMessages] = WeakKeyDictionary()

    def perform(self, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        with step_span(claim):
            errand = ERRANDS.get(claim.task.type)
            return errand(self._site, claim) if errand else self._take_step(claim, revoked)

    def _take_step(self, claim: Claim, revoked: Future[None]) -> list[Outcome]:
        run, site = claim.run, self._site
        definition = definition_of(site.harness, run.kind)
        if definition is None:
            return [_cannot_begin(claim, "unknown_kind", f"The deployed harness has no agent named {run.kind!r}.")]
        try:
            transcript = site.transcripts.of(run, claim.events)
        except CorruptHistory as error:
            log_error("history is corrupt", error, run_id=run.id)
            return [_cannot_begin(claim, "corrupt_history", error)]
        warm = self._warm.setdefault(transcript, WarmMessages())
        step = Step(
            claim, site.harness, definition, transcript, warm, site.runner, site.engine, revoked, site.transcripts
        )
        proceed: Proceed = partial(take_turn if step.is_turn else make_call, step)
        for feature in reversed(FEATURES):
            proceed = partial(feature, step, proceed)
        outcomes = proceed()
        if step.our_failure:
            raise step.our_failure
        if step.facts:
            outcomes[0].data["facts"] = step.facts
        if gained := step.new_labels - {*step.state.labels}:
            outcomes[0].data["labels"] = sorted(gained)
        return outcomes

    def timeout(self, type: str) -> float:
        harness = self._site.harness
        if type == "model":
            return harness.model_timeout + harness.policy_timeout
        return harness.tool_timeout if type == "tool" else max(harness.hook_timeout, 3 * notify.TIMEOUT_SECONDS)

    @property
    def must_retire(self) -> bool:
        return self._site.runner.is_stuck

    def close(self) -> None:
        self._site.runner.close()


def _cannot_begin(claim: Claim, code: str, cause: BaseException | str) -> Outcome:
    outcome = failure("turn_failed" if claim.task.type == "model" else "tool_failed", code, cause)
    outcome.data["facts"] = {"kind_is_gone": code == "unknown_kind"}
    outcome.hooks.append(Hook("settle", settlement(claim, [{"number": 0}])))  # what its claim may have reserved
    return outcome
