"""What the model activity and the tool activity share: one run, as this worker sees it."""

import asyncio
import hashlib
import inspect
import json
import random
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_ai import ToolDefinition, UsageLimits

from outlast.bridge.boundary import INTERCEPTORS, Interceptor
from outlast.bridge.errors import describe, traceback_of
from outlast.bridge.opening import Opening
from outlast.bridge.requests import Halt
from outlast.bridge.toolbox import Toolbox
from outlast.bridge.warm import WarmMessages
from outlast.engine.core import Engine
from outlast.engine.previews import PreviewWriter
from outlast.engine.rows import Run
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error, show_traceback
from outlast.loop.context import RunInfo
from outlast.loop.definition import Definition
from outlast.loop.hooks import Adds, BuiltIn, JudgedCall, Offered, StepHooks, agreed
from outlast.loop.live import Live, as_plain_text, is_text
from outlast.loop.policy import Deny, Policy, Rules, ToolCall, Verdict, strictest
from outlast.loop.profile import FeatureOptions, LoopProfile
from outlast.loop.state import OUTAGE, State
from outlast.loop.stored import LoopFacts, LoopTask
from outlast.loop.tools import effect_of, labels_of, retries_of
from outlast.loop.transcript import Transcript
from outlast.loop.worker import WorkerContext

if TYPE_CHECKING:
    from outlast.harness import Harness

T = TypeVar("T")

MAX_FAILURE_CHARS = 2000


@dataclass
class Pending:
    """What a step has added so far. Built-in tools and interceptors, which can return nothing, add to it directly."""

    facts: Json = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    kept: Json = field(default_factory=dict)  # text for later steps
    has_spent: bool = False  # it has sent a request to a model, which may be billed
    turned_away: bool = False  # one was refused, or could not be sent
    opened: bool = False  # its turn has opened the agent
    shares_state: bool = False  # among its calls, which must therefore run one at a time
    more_time: float = 0  # than its timeout, in seconds
    unfinished: list[Outcome] | None = None  # its call's events, in place of a result
    raised: Exception | None = None  # by its tool
    our_failure: Exception | None = None

    @property
    def cost_nothing(self) -> bool:
        """Whether a step that has failed surely spent nothing and did nothing."""
        return not self.has_spent and (self.turned_away or not self.opened)

    def open(self) -> None:
        self.opened = True

    def add(self, adds: Adds) -> None:
        self.facts |= adds.facts
        self.labels.update(adds.labels)


@dataclass(frozen=True)
class Step:
    worker: WorkerContext
    claim: Claim
    revoked: Future[None]  # set when the task is no longer ours
    state: State
    task: LoopTask
    transcript: Transcript
    warm: WarmMessages
    definition: Definition
    hooks: Sequence[StepHooks]
    policies_above: Sequence[Policy] = ()  # those of its definition that are not its agent's own
    route: str | None = None
    model: Any = None  # in place of the agent's
    interceptors: Sequence[Interceptor] = ()
    offered: Offered = field(default_factory=Offered)
    pending: Pending = field(default_factory=Pending)

    @property
    def engine(self) -> Engine:
        return self.worker.engine

    @property
    def harness(self) -> "Harness":
        return self.worker.harness

    @property
    def profile(self) -> LoopProfile:
        return self.definition.profile

    def options(self, kind: type[FeatureOptions]) -> FeatureOptions:
        return self.definition.options(kind)

    @property
    def facts(self) -> Json:
        """As they were stored before this step."""
        return self.state.facts

    @property
    def labels(self) -> set[str]:
        return {*self.state.labels, *self.pending.labels}

    @property
    def is_turn(self) -> bool:
        return self.claim.task.type == "model"

    @property
    def is_call(self) -> bool:
        """A function's entry is neither this nor a turn."""
        return self.claim.task.type == "tool"

    @property
    def may_chain(self) -> bool:
        return bool(self.claim.invocation and self.claim.invocation.may_chain)

    @property
    def is_shared(self) -> bool:
        return bool(self.claim.invocation and self.claim.invocation.is_shared)

    @property
    def position(self) -> int:
        """Of a tool step's call, in its round."""
        return int(self.claim.task.input["position"])

    @property
    def only_tool(self) -> str | None:
        return self.offered.only_tool() if self.offered.only_tool else None

    @property
    def can_be_postponed(self) -> bool:
        """Whether starting over later would throw nothing away."""
        return self.is_turn and not self.pending.has_spent

    def postponement(self, waiting_for: str) -> Halt:
        seconds = random.uniform(0.5, 1) * 2 ** min(self.state.postponements, 5)
        return Halt("turn_postponed", {"waiting_for": waiting_for, "retry_after": round(seconds, 2)})

    def leave_the_batch(self) -> Halt:
        """This turn and the run's later ones are taken alone."""
        self.pending.facts |= LoopFacts(goes_alone=True)
        return Halt("turn_postponed", {"waiting_for": "worker", "retry_after": 0})

    def built_in(self, name: str) -> BuiltIn | None:
        return next((each for each in self.offered.tools if each.tool.name == name), None)

    def judged(self, call: JudgedCall) -> Verdict:
        verdict = strictest([*filter(None, (hooks.judge(self, call) for hooks in self.hooks)), call.verdict], call.name)
        rulings = [ruling for hooks in self.hooks if (ruling := hooks.overrule(self, call, verdict))]
        return reduce(partial(agreed, "verdict"), rulings) if rulings else verdict

    @cached_property
    def info(self) -> RunInfo:
        return info_of(self.claim.run, self.task)

    @cached_property
    def opening(self) -> Opening:
        task, profile, offered = self.task, self.profile, self.offered
        instructed = profile.toolset_instructions if task.toolset_instructions is None else task.toolset_instructions
        toolbox = Toolbox(
            built_in=[each.tool for each in offered.tools if each.offered],
            reserved={each.tool.name for each in offered.tools},
            guidance={**profile.guidance, **task.guidance},
            client_tools=task.client_tools,
            can_defer=profile.deferred_tools_supported,
            with_instructions=instructed,
            only=offered.allowed_tools,
            always=[each.tool.name for each in offered.tools if not each.needs_mandate],
        )
        return Opening(
            agent=self.definition.agent,
            prompt=task.input,
            run_id=self.claim.run.id,
            conversation_id=self.claim.run.thread_id,
            model=self.model,
            deps=self.offered.open_deps or self.deps,
            history=task.history,
            earlier=task.earlier,
            instructions=[*offered.prompt, *filter(None, [task.system]), *offered.sections],
            metadata=task.metadata,
            usage_limits=UsageLimits(**vars(self.state.limits.usage_limits)),
            toolbox=toolbox,
            capabilities=[*offered.capabilities],
            holder=self.worker.runner.holder if self.may_chain else None,
        )

    @asynccontextmanager
    async def deps(self) -> AsyncIterator[Any]:
        """A factory that yields is resumed when the step ends, to close what it opened."""
        await self.worker.runner.sessions.keep(self.definition.agent, self.claim.run.tenant, self.claim.run.id)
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

        return self.worker.runner.run(as_this_step(), timeout, revoked, lambda: self.pending.more_time)

    def live(self, **where: int) -> Live | None:
        if not self.task.stream:
            return None
        previews, sink = PreviewWriter(self.engine, self.claim), self.harness.on_live

        def show(item: Json) -> None:
            previews.write(item, is_detail=not is_text(item))
            try:
                if sink and is_text(item):
                    sink(self.info, as_plain_text(item))
            except Exception as error:
                log_error("`on_live` failed", error, run_id=self.info.run_id)

        return Live(show, **where)

    @contextmanager
    def our_own_work(self, *but: type[Exception]) -> Iterator[None]:
        """Inside a tool call. An outage there is no result for the model to read: it loses the attempt."""
        try:
            yield
        except Exception as error:
            self.pending.our_failure = None if isinstance(error, but) else error
            raise

    def digest(self, *values: object) -> str:
        """Salted with a secret of the run, because it is stored in the clear and its input may be guessable."""
        text = json.dumps([self.task.salt, values], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    def refusal(self, name: str, tool: ToolDefinition | None) -> Deny | None:
        """What no policy and no approval can allow."""
        if self.only_tool not in (None, name):
            return Deny(f"Not run: only `{self.only_tool}` can be called in this turn.")
        try:
            if tool:  # each raises if it is ill declared
                labels_of(tool), retries_of(tool)
            effect = effect_of(tool) if tool else "unknown"
        except ValueError as error:
            return Deny(str(error))
        if self.state.limits.read_only and effect not in ("read_only", "internal"):
            return Deny(f"This run is read-only, so `{name}` ({effect}) cannot be called.")
        return None

    async def consult_policy(
        self, tool: ToolDefinition, arguments: Json, step: int, usage: Json, only: Sequence[Policy] | None = None
    ) -> Verdict:
        if not (policies := self.definition.policies if only is None else only):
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
            for policy in policies:
                answer = policy(call) if isinstance(policy, Rules) else await asyncio.to_thread(policy, call)
                answers.append(await answer if inspect.isawaitable(answer) else answer)
        except Exception as error:
            log_error("a policy failed", error, run_id=self.info.run_id)
            return Deny(f"The policy failed ({type(error).__name__}), so the call was not run.")
        return strictest(answers, tool.name)


CURRENT_STEP: ContextVar[Step] = ContextVar("outlast_current_step")  # for built-in tools and capabilities


def info_of(run: Run, stored: Json) -> RunInfo:
    task = LoopTask.of(stored)
    context = json.loads(json.dumps(task.context))  # a copy: the task outlives the step
    return RunInfo(
        run_id=run.id, tenant=run.tenant, session=task.session, context=context, agent=task.agent, draw=task.draw
    )


def failure(type: str, code: str, cause: BaseException | str, **data: object) -> Outcome:
    message = cause if isinstance(cause, str) else describe(cause)
    outcome = Outcome(type, {"code": code, **data}, {"failure": {"code": code, "message": message[:MAX_FAILURE_CHARS]}})
    return outcome if isinstance(cause, str) or data.get("waiting_for") == OUTAGE else with_traceback(outcome, cause)


def with_traceback(outcome: Outcome, error: BaseException) -> Outcome:
    show_traceback(text := traceback_of(error))
    return replace(
        outcome, data=outcome.data | {"raised": True}, payload={**(outcome.payload or {}), "traceback": text}
    )
