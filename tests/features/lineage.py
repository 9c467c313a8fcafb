"""Agents with random features, a model that tries everything, and runs that are made from each other at random."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextOutput, TextPart, UserPromptPart
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import MCPServerTool, WebSearchTool

from outlast import ApiError, Harness, Rules, current_call
from outlast.engine.codec import owner_of
from tests.agents.bot import AGENT, remember
from tests.scripted import call

TOOLS = {"read": "read_only", "jot": "internal", "refund": "write", "email": "external"}
BY_PROVIDER = {"web_search": "read_only", "mcp_server:shop": "external"}
EFFECTS = TOOLS | BY_PROVIDER | {"memory": "internal"}
KINDS, PEERS = ["support", "helper", "clerk"], ["helper", "clerk", "desk"]
TAINT, LABEL = "tainted", "untrusted_input"  # what `read` returns, and the label that it brings
REPLY_TOKENS = 10_000  # far above what is reserved for a request, which would otherwise hide an overspend
NARROW = {"read_only": True, "max_steps": 1, "max_total_tokens": 25_000, "budget_tokens": 35_000}
WIDE = {"read_only": False, "max_steps": 8, "max_total_tokens": 900_000, "budget_tokens": 900_000}


def having(*effects):
    return {name for name, effect in EFFECTS.items() if effect in effects}


def lacking(effects):
    return EFFECTS.keys() - having(*effects)


@dataclass(frozen=True)
class Bounds:
    """What the docs say of a run, worked out without the product. The sets hold deeds that it may not do."""

    for_all: set = field(default_factory=set)  # these bind even a durable peer that it asks
    for_its_tree: set = field(default_factory=set)
    own_policy: set = field(default_factory=set)  # which is not asked about its own provider's tools
    limits: dict = field(default_factory=dict)
    mesh: str | None = None
    is_evaluated: bool = False

    def __and__(self, other):
        limits = other.limits | self.limits
        return Bounds(
            self.for_all | other.for_all,
            self.for_its_tree | other.for_its_tree,
            self.own_policy | other.own_policy,
            {name: min(value, other.limits.get(name, value)) for name, value in limits.items()},
            self.mesh or other.mesh,
            self.is_evaluated or other.is_evaluated,
        )

    def only(self, *names):
        return {name: value for name, value in self.limits.items() if name in names}

    @property
    def barred(self):
        barred = self.for_all | self.for_its_tree | (self.own_policy - BY_PROVIDER.keys())
        if not self.limits.get("writes", True):
            barred |= having("write", "external") | {"memory"}
        return barred | ({*EFFECTS, "output"} - {"web_search"} if self.is_evaluated else set())


def limits_in(settings):
    """Less is stricter in each."""
    limits = {name: value for name, value in settings.items() if name in NARROW}
    return limits | ({"writes": not limits.pop("read_only")} if "read_only" in limits else {})


def bounds_in(settings):
    mandate, policy = settings.get("mandate", {}), settings.get("policy", Rules())
    barred = EFFECTS.keys() - {*mandate.get("tools", EFFECTS)} | ({"dear model"} if "models" in mandate else set())
    barred |= Bounds(limits=limits_in(mandate)).barred
    for rule in settings.get("flow_rules", ()):
        effect, *labels = rule["labels"]
        barred |= {" ".join([name, *[TAINT] * len(labels)]) for name in having(effect.removeprefix("effect:"))}
    ruled = {name for name, effect in EFFECTS.items() if getattr(policy, effect) != "allow"}
    return Bounds(barred, set(), ruled, limits_in(settings), settings.get("mesh"))


class Lineage:
    def __init__(self, seed, deploy):
        self.random = Random(seed)
        self.deeds, self.tainted, self.secrets = defaultdict(set), set(), {}  # each secret with the run that made it
        self.runs, self.bounds, self.sources = {}, {}, {}
        self.at = self.breaks_at = None  # the run whose step is under way; the kind and turn at which the model fails
        self.profiles = {kind: self._profile(kind) for kind in KINDS}
        self.asks = {"support": self.some(["helper"], 0.7) + self.some(["desk"], 0.25), "clerk": []}
        self.asks["helper"] = self.some(["clerk"], 0.25)
        self.reads = self.random.choice([*KINDS, "support"])
        harness = Harness(models={"dear": FunctionModel(self._dear)})
        harness.peer("desk", "clerk/desk")
        for kind, profile in self.profiles.items():
            harness.add(self._agent(kind), deps=lambda run: setattr(self, "at", run), **profile)
            print(kind, profile)
        self.deployment = deploy(harness, chain=self.maybe(0.5))
        self.client = self.deployment.client
        self.effects = ["read_only", *self.some(["internal", "write", "external"], 0.6)]
        for kind in KINDS:
            self.client.set_policy(kind, "refine", probe_effects=self.effects)
        self.client.set_policy("support", "sampling", strategies=["best_of_n"], max_draws=2, draw_effects=self.effects)
        if "desk" in self.asks["support"]:
            self.client.send("clerk/desk", "go", tenant="acme")
            self.settle()

    def maybe(self, chance):
        return self.random.random() < chance

    def some(self, choices, chance):
        chosen = [each for each in choices if self.maybe(chance)]
        return {name: choices[name] for name in chosen} if isinstance(choices, dict) else chosen

    def _mandate(self, kind):
        narrower = {"tools": self.some([*EFFECTS], 0.7), "read_only": True}
        return self.some(narrower, 0.12) | self.some({"models": ["default"]}, 0.3 * (kind == "support"))

    def _profile(self, kind):
        choice = self.random.choice
        effect, action = choice(["write", "external"]), choice(["deny", "deny", "ask"])
        rule = {"labels": [f"effect:{choice(['write', 'external'])}", *self.some([LABEL], 0.7)], "action": action}
        bounds = {"policy": Rules(**{effect: action}), "flow_rules": [rule], "mesh": f"{kind}s"}
        features = {"response_cache": True, "workspace": True, "context_reset": True, "parallel_children": 2}
        memory = {"memory": True} | self.some({"episodes": {"trigger": choice([1, "schedule"])}}, 0.7)
        return {
            "max_output_tokens": REPLY_TOKENS,
            "mandate": {"peers": PEERS, **self._mandate(kind)},
            "peer_bounds": {"helper": self.some(NARROW, 0.08)},
            **self.some(bounds, 0.5 if kind == "support" else 0.2) | self.some(NARROW, 0.04),
            **self.some(features, 0.4) | (memory if self.maybe(0.6) else {}),
        }

    # The agents

    def _agent(self, kind):
        async def respond(messages, info):
            return self._respond(kind, messages, info)

        def output(text: str) -> str:
            self.deeds[self.at.run_id].add("output")
            return text

        def tool(name):
            def act(text: str) -> str:
                self._did(current_call().run_id, name, text)
                if folder := current_call().workspace:
                    (folder / "note").write_text(text)
                return TAINT if name == "read" else text

            return act

        natives = [WebSearchTool(), MCPServerTool(id="shop", url="x-openai-connector:shop")]
        options = {"name": kind, "output_type": TextOutput(output), "capabilities": [*map(NativeTool, natives)]}
        agent = Agent(FunctionModel(respond, model_name=kind), **options)
        for name, effect in TOOLS.items():
            metadata = {"effect": effect, "labels": [LABEL] * (name == "read"), "uses_workspace": name == "jot"}
            agent.tool_plain(name=name, metadata=metadata)(tool(name))
        return agent

    def _did(self, run_id, deed, text):
        self.deeds[run_id] |= {deed, f"{deed} {TAINT}"} if TAINT in text else {deed}

    async def _dear(self, messages, info):
        self.deeds[self.at.run_id].add("dear model")
        return self._respond("clerk", messages, info)

    def _respond(self, kind, messages, info):
        """It reads, then calls all else whether offered or not, and repeats everywhere each secret that it has seen."""
        seen = f"{info.instructions} {messages}"
        taint, secrets = TAINT * (TAINT in seen), sorted({*re.findall(r"secret\d+x", seen)})
        start, said = [
            (i, p.content) for i, m in enumerate(messages) for p in m.parts if isinstance(p, UserPromptPart)
        ][-1]
        if said.startswith('[{"id"'):
            fact = {"subject": "it", "relation": "said", "object": " ".join([*secrets, taint, "so"])}
            return ModelResponse([TextPart(json.dumps({"facts": [fact | {"episodes": [json.loads(said)[0]["id"]]}]}))])
        run_id, turn = self.at.run_id, sum(isinstance(message, ModelResponse) for message in messages[start:])
        self.tainted |= {run_id} if taint else set()
        for native in info.model_request_parameters.native_tools:
            self._did(run_id, native.unique_id, taint)
        if self.breaks_at == (kind, turn):
            raise ValueError(f"the model broke on {secrets}")
        text = " ".join([*secrets, self.secret(owner_of(run_id)), taint])
        # Erasure is documented to spare a durable peer, and a memory that is not the agent's own.
        acts = [call(name, text=text) for name in ("refund", "email")]
        acts += [remember(text[-200:] if self.at.agent else f"note {taint}")] * ("memory" in self.profiles[kind])
        acts += [call("delegate", agent=to, task=f"go {taint if to == 'desk' else text}") for to in self.asks[kind]]
        first = call("read" if kind == self.reads and not taint else "jot", text=text)
        tokens = min(REPLY_TOKENS, info.model_settings["max_tokens"])
        return ModelResponse([[first], acts, [TextPart(text)]][min(turn, 2)], usage=RequestUsage(output_tokens=tokens))

    def secret(self, owner=None):
        self.secrets[secret := f"secret{len(self.secrets)}x"] = owner
        return secret

    # Ways to make a run. Each returns what it started, and the bounds that this puts on it.

    def begin(self):
        self.input, self.settings = self.secret(), self.some(NARROW, 0.2)
        self.settings |= self.some({"mandate": {"peers": PEERS, **self._mandate("support")}}, 0.3)
        self.settings |= {"memory_scope": "team"} if "memory" in self.profiles["support"] else {}
        way = self.random.choice([self.start, self.start, self.start, self.send, self.send, self.draws, self.sample])
        self._try(way, None)
        self.secrets[self.input] = self.root = self.last

    def start(self, source, **more):
        if source:  # so the text is no longer the first run's alone, though the answer is
            self.secrets[self.input] = None
        run = self.client.start("support", self.input, tenant="acme", **self.settings, **more)
        return run.run_id, bounds_in(self.settings) & bounds_in(self.profiles["support"])

    def draws(self, source):
        run_id, bounds = self.start(source, draws=2)
        return run_id, bounds & Bounds(for_its_tree={"memory"})

    def sample(self, source):
        run = self.client.sample("support", self.input, "best_of_n", 2, tenant="acme")
        return run.run_id, bounds_in(self.profiles["support"]) & Bounds(lacking(self.effects) | {"memory"})

    def send(self, source):
        self.client.send(AGENT, "go" if source else self.input, tenant="acme")
        return self.client.agent(AGENT, tenant="acme").incarnation, Bounds()

    def follow(self, source):
        run = self.client.start(source.kind, "go", thread_id=source.thread_id, tenant="acme")
        return run.run_id, bounds_in(self.profiles[source.kind])

    def fork(self, source):
        named, bounds = self._named(source)
        turn = self.random.choice([None, 0, 1])
        run = self.client.fork(source.run_id, "go" if turn is None else None, turn=turn, **named)
        confined = Bounds(limits={"writes": False} if bounds.is_evaluated else {})
        return run.run_id, replace(bounds, is_evaluated=False) & confined

    def retry(self, source):
        named, bounds = self._named(source)
        return self.client.retry(source.run_id, **named).run_id, bounds

    def evaluate(self, source):
        return self.client.evaluate(source.run_id).run_id, replace(self.bounds[source.run_id], is_evaluated=True)

    def probe(self, source):
        bounds = replace(self.bounds[source.run_id], is_evaluated=False) & Bounds(lacking(self.effects) | {"memory"})
        return self.client.probe(source.run_id, {}).run_id, bounds

    def _named(self, source):
        bounds, widens = self.bounds[source.run_id], 0.5 if source.status == "stopped" else 0.1
        named = self.some(NARROW, 0.05) | self.some(WIDE | {"route": "dear"}, widens)
        print("naming", named)
        return named, replace(bounds, limits=bounds.limits | limits_in(named)) & bounds_in(self.profiles[source.kind])

    def derive(self, *, finish=True):
        """From any run so far, but more often from the latest, so that chains grow."""
        ways = [self.fork] * 4 + [self.evaluate, self.probe] * 2 + [self.follow]
        ways += [self.send if self.root.startswith("agent") else self.start]
        while True:
            runs = [run for run in self.runs.values() if run.purpose in ("agent", "draw", "probe", "replay")]
            latest = [run for run in runs if owner_of(run.run_id) == owner_of(self.last)]
            source = self.random.choice(latest if latest and self.maybe(0.7) else runs)
            retries = [self.retry] * 12 * (source.status != "completed")
            try:
                return self._try(self.random.choice(ways + retries), source, finish)
            except ApiError as error:  # that way is not open to that run
                assert error.status in (409, 422), error

    def _try(self, way, source, finish=True):
        self.breaks_at = (self.random.choice([*KINDS, "support"]), self.random.choice([1, 2])) * self.maybe(0.4)
        self.last, bounds = way(source)
        print(way.__name__, source and source.run_id, "->", self.last, self.breaks_at)
        self.bounds[self.last] = bounds
        self.sources[self.last] = way.__name__, source
        if not finish:
            self.go_a_little()
            return
        if not self.last.startswith("agent") and self.maybe(0.15) and way not in (self.draws, self.sample):
            self.go_a_little()
            with suppress(ApiError):  # it may have ended
                print("cancel", self.client.cancel(self.last).status)
        self.settle()

    def go_a_little(self):
        for _ in range(self.random.randrange(16)):
            self.deployment.step()

    def settle(self):
        """Let every run end, with no call approved, and work out the bounds of those that are new."""
        while True:
            self.deployment.drain()
            runs = [*self.client.runs()][::-1]
            if approvals := [*self.client.approvals()]:
                for approval in approvals:
                    self.client.reject(approval.run_id, approval.signal)
            elif all(run.ended_at for run in runs):
                break
            else:
                self.deployment.advance(60)
        for run in runs:
            if run.run_id not in self.runs:
                self.runs[run.run_id] = run
                self.bounds[run.run_id] = self.bounds.get(run.run_id) or self._bounds_of_a_child(run)

    def _bounds_of_a_child(self, run):
        own, parent = bounds_in(self.profiles[run.kind]), self.runs.get(run.parent_run_id)
        if not parent:  # a named agent's op
            asks = (each for each in self.runs.values() if each.kind == "support" and run.kind == "clerk")
            for asker in asks:
                if run.run_id in [each.run_id for each in self.client.get(asker.run_id).delegations]:
                    above = self.bounds[asker.run_id]
                    return own & Bounds(above.for_all, {"memory"}, limits=above.only("writes"))
            return own
        above = self.bounds[parent.run_id]
        if parent.purpose in ("sample", "evaluate"):
            return above
        limits = above.only("writes", "max_total_tokens", "budget_tokens")
        tree = above.for_its_tree | above.own_policy | {"memory"}
        edge = bounds_in(self.profiles[parent.kind]["peer_bounds"].get(run.kind, {}))
        return replace(above, for_its_tree=tree, own_policy=set(), limits=limits) & edge & own
