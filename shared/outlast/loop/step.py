"""What the model activity and the tool activity share: one run, as this worker sees it."""

import asyncio
import hashlib
import inspect
import json
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from pydantic_ai import RunUsage, ToolDefinition, UsageLimits

from outlast.bridge.boundary import INTERCEPTORS, Interceptor
from outlast.bridge.errors import describe
from outlast.bridge.model_step import RequestedCall
from outlast.bridge.opening import Opening
from outlast.bridge.requests import Halt
from outlast.bridge.toolbox import Toolbox
from outlast.bridge.warm import WarmMessages
from outlast.engine.core import Engine
from outlast.engine.rows import Run
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error
from outlast.loop.context import RunInfo
from outlast.loop.harness import Definition, Harness
from outlast.loop.limits import Limits
from outlast.loop.policy import Deny, Rules, ToolCall, Verdict, strictest
from outlast.loop.profile import Profile
from outlast.loop.runner import Runner
from outlast.loop.state import STATE, State
from outlast.loop.tools import effect_of, labels_of
from outlast.loop.transcript import Transcript, Transcripts

T = TypeVar("T")
CallJudge: TypeAlias = Callable[[str, ToolDefinition | None, Verdict, bool], Verdict]

MAX_FAILURE_CHARS = 2000
_COUNTED = ("requests", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@dataclass
class Setup:
    """What a segment starts from. Features add to it."""

    limits: Limits
    task: Json = field(default_factory=dict)  # over the run's own
    said: dict[str, object] = field(default_factory=dict)  # user messages to add to the conversation, by id


@dataclass
class Step:
    claim: Claim
    harness: Harness
    definition: Definition
    transcript: Transcript
    warm: WarmMessages
    runner: Runner
    engine: Engine
    revoked: Future[None]  # set when the task is no longer ours
    transcripts: Transcripts  # of other runs
    setups: list[Callable[["Step", Setup], None]] = field(default_factory=list)
    last_setups: list[Callable[["Step", Setup], None]] = field(default_factory=list)
    own_calls: list[Json] = field(default_factory=list)  # that the model must see although the conversation is cut
    notes_are_fixed: bool = False
    only_tool: str | None = None  # set during a turn that may call nothing else, and cannot answer
    kept: Json = field(default_factory=dict)  # text that a setup or a built-in tool records for later steps
    facts: Json = field(default_factory=dict)  # ids, counts and flags that it records in the run's state
    interceptors: list[Interceptor] = field(default_factory=list)  # of requests to models, outermost first
    has_spent: bool = False  # it has sent one
    our_failure: Exception | None = None
    model: Any = None  # in place of the agent's
    judges: list[CallJudge] = field(default_factory=list)  # after the policy, in a turn and again before a tool's body
    requested: Sequence[RequestedCall] = ()  # by the turn
    answer: Json | None = None  # a `result` or an `error` for the call, in place of running it
    cuts_results: bool = True  # at `tool_output_limit`
    prompt: list[str] = field(default_factory=list)  # straight after the agent's own instructions
    for_a_child: Json = field(default_factory=dict)  # over its task
    new_labels: set[str] = field(default_factory=set)
    outbound: Callable[[str], Json | None] = lambda tool: None  # the mandate for a call to send along

    @property
    def labels(self) -> set[str]:
        return {*self.state.labels, *self.new_labels}

    def fact(self, name: str) -> Any:
        return self.facts.get(name, self.state.facts.get(name))

    def judged(self, name: str, tool: ToolDefinition | None, verdict: Verdict, nested: bool = False) -> Verdict:
        for judge in self.judges:
            verdict = judge(name, tool, verdict, nested)
        return verdict

    @property
    def profile(self) -> Profile:
        return self.definition.profile

    @property
    def is_turn(self) -> bool:
        return self.claim.task.type == "model"

    @property
    def may_write_memory(self) -> bool:
        return may_write_memory(self.state.limits, self.profile)

    @property
    def can_be_postponed(self) -> bool:
        """Whether starting over later would throw nothing away."""
        return self.is_turn and not self.has_spent

    def postponement(self, waiting_for: str) -> Halt:
        seconds = random.uniform(0.5, 1) * 2 ** min(self.state.postponements, 5)
        return Halt("turn_postponed", {"waiting_for": waiting_for, "retry_after": round(seconds, 2)})

    @cached_property
    def state(self) -> State:
        return STATE.validate_python(self.claim.run.state)

    @cached_property
    def info(self) -> RunInfo:
        return info_of(self.claim.run, self.transcript.task)

    @cached_property
    def opening(self) -> Opening:
        """Features add their tools, prompt sections and capabilities to it."""
        task, profile = self.transcript.task, self.profile
        toolbox = Toolbox(
            guidance=profile.guidance | task.get("guidance", {}),
            client_tools=task.get("client_tools"),
            can_defer=profile.deferred_tools_supported,
            with_instructions=task.get("toolset_instructions", profile.toolset_instructions),
        )
        return Opening(
            agent=self.definition.agent,
            prompt=task.get("input"),
            run_id=self.claim.run.id,
            conversation_id=self.claim.run.thread_id,
            model=self.model,
            deps=self.deps,
            history=task.get("history", ()),
            earlier=task.get("earlier", ()),
            instructions=[*self.prompt, *filter(None, [task.get("system")])],
            metadata=deepcopy(task.get("metadata")),
            usage_limits=UsageLimits(**vars(self.state.limits.usage_limits)),
            toolbox=toolbox,
        )

    @asynccontextmanager
    async def deps(self) -> AsyncIterator[Any]:
        """A factory that yields is resumed when the step ends, to close what it opened."""
        await self.runner.sessions.keep(self.definition.agent, self.claim.run.tenant, self.claim.run.id)
        made = self.definition.deps(self.info) if self.definition.deps else None
        async with AsyncExitStack() as stack:
            if inspect.isasyncgen(made):
                yield await stack.enter_async_context(asynccontextmanager(lambda: made)())
            elif inspect.isgenerator(made):
                yield stack.enter_context(contextmanager(lambda: made)())
            else:
                yield await made if inspect.isawaitable(made) else made

    def run(self, work: Coroutine[Any, Any, T], timeout: float, revoked: Future[None] | None = None) -> T:
        async def as_this_step() -> T:
            CURRENT_STEP.set(self)
            INTERCEPTORS.set(self.interceptors)
            return await work

        return self.runner.run(as_this_step(), timeout, revoked)

    @contextmanager
    def our_own_work(self, *but: type[Exception]) -> Iterator[None]:
        """Inside a tool call. An outage there is no result for the model to read: it loses the attempt."""
        try:
            yield
        except Exception as error:
            self.our_failure = None if isinstance(error, but) else error
            raise

    def digest(self, *values: object) -> str:
        """Salted with a secret of the run, because it is stored in the clear and its input may be guessable."""
        text = json.dumps([self.transcript.task["salt"], values], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    def refusal(self, name: str, tool: ToolDefinition | None) -> Deny | None:
        """What no policy and no approval can allow."""
        if self.only_tool not in (None, name):
            return Deny(f"Not run: only `{self.only_tool}` can be called in this turn.")
        try:
            effect = effect_of(tool) if tool and labels_of(tool) else "unknown"  # both raise if ill declared
        except ValueError as error:
            return Deny(str(error))
        if self.state.limits.read_only and effect not in ("read_only", "internal"):
            return Deny(f"This run is read-only, so `{name}` ({effect}) cannot be called.")
        return None

    async def consult_policy(self, tool: ToolDefinition, arguments: Json, step: int, usage: Json) -> Verdict:
        if not self.definition.policies:
            return "allow"
        call = ToolCall(
            tool=tool.name,
            arguments=json.loads(json.dumps(arguments)),  # a copy: the approver must see the original
            effect=effect_of(tool),
            metadata=tool.metadata or {},
            run_id=self.info.run_id,
            tenant=self.info.tenant,
            session=self.info.session,
            step=step,
            usage=usage,
        )
        answers = []
        try:
            for policy in self.definition.policies:
                answer = policy(call) if isinstance(policy, Rules) else await asyncio.to_thread(policy, call)
                answers.append(await answer if inspect.isawaitable(answer) else answer)
        except Exception as error:
            log_error("a policy failed", error, run_id=self.info.run_id)
            return Deny(f"The policy failed ({type(error).__name__}), so the call was not run.")
        return strictest(answers, tool.name)


CURRENT_STEP: ContextVar[Step] = ContextVar("outlast_current_step")  # for built-in tools

Proceed: TypeAlias = Callable[[], list[Outcome]]
# How a feature joins the loop: it adds to `step.opening`, lets the step proceed, and may amend its outcomes.
Feature: TypeAlias = Callable[[Step, Proceed], list[Outcome]]


def info_of(run: Run, task: Json) -> RunInfo:
    context = json.loads(json.dumps(task.get("context", {})))  # a copy: the task outlives the step
    return RunInfo(
        run_id=run.id,
        tenant=run.tenant,
        session=task.get("session"),
        context=context,
        agent=task.get("agent"),
        draw=task.get("draw"),
    )


def may_write_memory(limits: Limits, profile: Profile) -> bool:
    return profile.unattended_memory_writes or limits.remembers or not (limits.read_only or limits.unattended)


def uncounted(counts: Json) -> RunUsage:
    cost = Decimal(counts["cost_usd_micros"]) / 1_000_000 if "cost_usd_micros" in counts else None
    return RunUsage(**{name: counts[name] for name in _COUNTED if name in counts}, cost=cost)


def counted(usage: RunUsage) -> Json:
    counts = {name: getattr(usage, name) for name in _COUNTED if getattr(usage, name)}
    return counts if usage.cost is None else counts | {"cost_usd_micros": round(usage.cost * 1_000_000)}


def failure(type: str, code: str, cause: BaseException | str, **data: object) -> Outcome:
    message = cause if isinstance(cause, str) else describe(cause)
    return Outcome(type, {"code": code, **data}, {"failure": {"code": code, "message": message[:MAX_FAILURE_CHARS]}})
