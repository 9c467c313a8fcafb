"""Flow rules: ask or deny when a call would bring together labels that should stay apart."""

from collections.abc import Sequence

from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.mesh import MeshFacts, MeshOptions, MeshTask
from outlast.loop.hooks import JudgedCall, Recorded, StepHooks
from outlast.loop.policy import Deny, Question, Verdict
from outlast.loop.step import Step
from outlast.loop.tools import declares, labels_of

_STALE = Deny("Not run: what this run has seen has changed since the call was allowed. Call it again.")


class ApplyFlowRules(StepHooks):
    def __init__(self) -> None:
        self.decided: list[Json] = []  # about each of the turn's calls
        self.assumed: set[str] = set()  # from the turn's earlier calls
        self.tracks_labels = False

    def offer(self, step: Step) -> None:
        # With no rules here, labels still count for whoever gets the answer.
        if (rules := _rules(step)) != [*MeshFacts.of(step.facts).flow_rules]:  # now, since the step may start a child
            step.pending.facts |= MeshFacts(flow_rules=rules)
        self.tracks_labels = bool(rules or step.labels or MeshFacts.of(step.facts).mandate)

    def judge(self, step: Step, call: JudgedCall) -> Verdict | None:
        if not self.tracks_labels or isinstance(call.verdict, Deny):
            return None
        if call.tool is None:
            return Deny(f"There is no tool `{call.name[:128]}`.") if _rules(step) else None
        labels = labels_of(call.tool)
        if not (earlier := _judged_in_its_turn(step, call)):
            return _verdict(_tripped(step, labels, self.assumed | step.labels))
        tripped = _tripped(step, labels, {*earlier["held"], *MeshFacts.of(step.facts).brought})
        is_stale = labels - {*earlier["labels"]} or any(_key(rule) not in earlier["tripped"] for rule in tripped)
        return _STALE if is_stale else _verdict(tripped)

    def overrule(self, step: Step, call: JudgedCall, verdict: Verdict) -> None:
        self.tracks_labels |= declares(call.tool, "labels")  # they follow the text to runs that do have rules
        if step.is_turn:
            labels = labels_of(call.tool) if call.tool and not isinstance(verdict, Deny) else set()
            tripped = _tripped(step, labels, held := self.assumed | step.labels)
            keys = {"releases": [_key(rule) for rule in tripped if rule["once"]], "tripped": [*map(_key, tripped)]}
            self.decided.append({"labels": sorted(labels), "held": sorted(held), **keys})
            self.assumed |= labels
        elif (
            self.tracks_labels
            and call.tool
            and not _judged_in_its_turn(step, call)
            and (verdict == "allow" or not call.nested)
        ):
            step.pending.labels |= labels_of(call.tool)  # at once, since the tool may make another call

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        facts, calls = MeshFacts.of(step.facts), outcomes[0].data.get("calls", ())
        noted = MeshFacts(flow_rules=rules) if (rules := _rules(step)) != [*facts.flow_rules] else MeshFacts()
        if not (self.tracks_labels and calls):
            brought = {"brought": sorted(step.pending.labels)} if self.tracks_labels and step.pending.labels else {}
            return Recorded(facts=noted, data=brought) if noted or brought else None
        ready = [decided for call, decided in zip(calls, self.decided, strict=False) if call["status"] == "ready"]
        if facts.brought:
            noted.update(MeshFacts(brought=[]))
        if released := {key for decided in ready for key in decided["releases"]}:  # by an approval that was replayed
            noted.update(MeshFacts(released=sorted({*facts.released, *released})))
        return Recorded(
            facts=noted,
            labels=[label for decided in ready for label in decided["labels"]],
            calls={position: {"facts": decided} for position, decided in enumerate(self.decided)},
        )


def _rules(step: Step) -> list[Json]:
    """Its parent's too. A deploy can add to them, but takes none away."""
    known, options = MeshFacts.of(step.facts | step.pending.facts).flow_rules, step.options(MeshOptions)
    own = [
        {"labels": [*rule.labels], "action": rule.action, "once": (rule.recheck or options.recheck) == "until_approved"}
        for rule in options.flow_rules
    ]
    return [*known, *(rule for rule in (*own, *MeshTask.of(step.task).flow_rules) if rule not in known)]


def _judged_in_its_turn(step: Step, call: JudgedCall) -> Json | None:
    decided = {} if step.is_turn or call.nested else step.state.calls[call.position].facts
    return decided if "held" in decided else None


def _tripped(step: Step, labels: set[str], held: set[str]) -> list[Json]:
    released = MeshFacts.of(step.facts).released
    return [
        rule
        for rule in _rules(step)
        if labels & {*rule["labels"]} and labels | held >= {*rule["labels"]}
        if rule["action"] == "deny" or (rule["action"] == "ask" and _key(rule) not in released)
    ]


def _key(rule: Json) -> str:
    return "\n".join(rule["labels"])


def _verdict(tripped: list[Json]) -> Verdict:
    if denying := next((rule for rule in tripped if rule["action"] == "deny"), None):
        return Deny(f"A flow rule keeps these apart: {', '.join(denying['labels'])}.")
    return Question() if tripped else "allow"
