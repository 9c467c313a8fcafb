"""Flow rules: ask or deny when a call would bring together labels that should stay apart."""

from dataclasses import dataclass, field

from pydantic_ai import ToolDefinition

from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.loop.policy import Deny, Verdict, strictest
from outlast.loop.step import Proceed, Step
from outlast.loop.tools import labels_of

_STALE = Deny("Not run: what this run has seen has changed since the call was allowed. Call it again.")


def apply_flow_rules(step: Step, proceed: Proceed) -> list[Outcome]:
    facts, profile = step.state.facts, step.profile
    known = facts.get("flow_rules", [])  # its parent's too. A deploy can add to them, but takes none away.
    own = [
        {"labels": [*rule.labels], "action": rule.action, "once": (rule.recheck or profile.recheck) == "until_approved"}
        for rule in profile.flow_rules
    ]
    own += step.transcript.task.get("flow_rules", [])  # of an agent that asked it
    if (rules := [*known, *(rule for rule in own if rule not in known)]) != known:
        step.facts["flow_rules"] = rules
    # With no rules here, labels still count for whoever gets the answer.
    if not (rules or step.labels or "mandate" in facts):
        return proceed()
    judge = _Judge(step, rules)
    step.judges.append(judge.in_a_turn if step.is_turn else judge.at_execution)
    outcomes = proceed()
    if not step.is_turn and step.new_labels:
        outcomes[0].data["brought"] = sorted(step.new_labels)
    if step.is_turn and (calls := outcomes[0].data.get("calls")):
        step.facts |= {"brought": []} if facts.get("brought") else {}
        for call, decided in zip(calls, judge.decided, strict=False):
            call.setdefault("facts", {}).update(decided)
            if call["status"] == "ready":
                step.new_labels |= {*decided["labels"]}
            if call["status"] == "ready" and decided["releases"]:  # in an evaluation, by a recorded approval
                step.facts["released"] = sorted({*(step.fact("released") or ()), *decided["releases"]})
    return outcomes


@dataclass
class _Judge:
    step: Step
    rules: list[Json]
    decided: list[Json] = field(default_factory=list)
    assumed: set[str] = field(default_factory=set)  # from the turn's earlier calls

    def in_a_turn(self, name: str, tool: ToolDefinition | None, verdict: Verdict, nested: bool) -> Verdict:
        if self.rules and tool is None and not isinstance(verdict, Deny):
            verdict = Deny(f"There is no tool `{name[:128]}`.")
        labels = labels_of(tool) if tool and not isinstance(verdict, Deny) else set()
        tripped = self._tripped(labels, self.assumed | self.step.labels)
        verdict = _with(verdict, tripped)
        self.decided.append(
            {
                "labels": sorted(labels),
                "held": sorted(self.assumed | self.step.labels),
                "releases": [_key(rule) for rule in tripped if rule["once"]],
                "tripped": [_key(rule) for rule in tripped],
            }
        )
        self.assumed |= set() if isinstance(verdict, Deny) else labels
        return verdict

    def at_execution(self, name: str, tool: ToolDefinition | None, verdict: Verdict, nested: bool) -> Verdict:
        assert tool
        step, labels = self.step, labels_of(tool)
        decided = step.state.calls[step.claim.task.input["position"]].facts
        if nested or "held" not in decided:  # no turn has judged it
            verdict = _with(verdict, self._tripped(labels, step.labels))
            step.new_labels |= labels if verdict == "allow" or not nested else set()
            return verdict
        tripped = self._tripped(labels, {*decided["held"], *step.state.facts.get("brought", ())})
        if labels - {*decided["labels"]} or any(_key(rule) not in decided["tripped"] for rule in tripped):
            return _STALE
        return _with(verdict, tripped)

    def _tripped(self, labels: set[str], held: set[str]) -> list[Json]:
        released = self.step.state.facts.get("released", ())
        return [
            rule
            for rule in self.rules
            if labels & {*rule["labels"]} and labels | held >= {*rule["labels"]}
            if rule["action"] == "deny" or (rule["action"] == "ask" and _key(rule) not in released)
        ]


def _key(rule: Json) -> str:
    return "\n".join(rule["labels"])


def _with(verdict: Verdict, tripped: list[Json]) -> Verdict:
    denials = [
        Deny(f"A flow rule keeps these apart: {', '.join(r['labels'])}.") for r in tripped if r["action"] == "deny"
    ]
    return strictest([verdict, *denials, *(["ask"] if tripped else [])], "")
