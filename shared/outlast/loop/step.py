"""What the model activity and the tool activity share: one run, as this worker sees it."""

import asyncio
import hashlib
import inspect
import json
from dataclasses import dataclass
from functools import cached_property

from pydantic_ai import RunUsage, ToolDefinition

from outlast.bridge.errors import describe
from outlast.bridge.opening import Opening
from outlast.bridge.warm import WarmMessages
from outlast.engine.core import Engine
from outlast.engine.worker import Claim, Outcome
from outlast.engine.workflow import Json
from outlast.logs import log_error
from outlast.loop.context import RunInfo
from outlast.loop.flow import AGENT_LOOP
from outlast.loop.harness import Harness, Profile
from outlast.loop.policy import Deny, Rules, ToolCall, Verdict, strictest
from outlast.loop.runner import Runner
from outlast.loop.state import State
from outlast.loop.tools import RESERVED_TOOLS, effect_of
from outlast.loop.transcript import Transcript

MAX_FAILURE_CHARS = 2000
_COUNTED = ("requests", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@dataclass
class Step:
    claim: Claim
    harness: Harness
    profile: Profile
    transcript: Transcript
    warm: WarmMessages
    runner: Runner
    engine: Engine

    @cached_property
    def state(self) -> State:
        return AGENT_LOOP.state.validate_python(self.claim.run.state)

    @cached_property
    def info(self) -> RunInfo:
        run, task = self.claim.run, self.transcript.task
        context = json.loads(json.dumps(task.get("context", {})))  # a copy: the task outlives the step
        return RunInfo(run_id=run.id, tenant=run.tenant, session=task.get("session"), context=context)

    async def opening(self) -> Opening:
        deps = self.profile.deps(self.info) if self.profile.deps else None
        task = self.transcript.task
        return Opening(
            agent=self.profile.agent,
            prompt=task["input"],
            run_id=self.claim.run.id,
            conversation_id=self.claim.run.thread_id,
            deps=await deps if inspect.isawaitable(deps) else deps,
            history=task.get("history", ()),
            earlier=task.get("earlier", ()),
            instructions=task.get("system"),
            usage_limits=self.profile.usage_limits,
            hidden_tools=RESERVED_TOOLS,
            can_defer=self.profile.deferred_tools_supported,
        )

    def digest(self, *values: object) -> str:
        """Salted with a secret of the run, because it is stored in the clear and its input may be guessable."""
        text = json.dumps([self.transcript.task["salt"], values], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    def refusal(self, name: str, tool: ToolDefinition | None) -> Deny | None:
        """What no policy and no approval can allow."""
        try:
            effect = effect_of(tool) if tool else "unknown"
        except ValueError as error:
            return Deny(str(error))
        if self.state.limits.read_only and effect not in ("read_only", "internal"):
            return Deny(f"This run is read-only, so `{name}` ({effect}) cannot be called.")
        return None

    async def consult_policy(self, tool: ToolDefinition, arguments: Json, step: int, usage: Json) -> Verdict:
        if not self.profile.policies:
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
            for policy in self.profile.policies:
                answer = policy(call) if isinstance(policy, Rules) else await asyncio.to_thread(policy, call)
                answers.append(await answer if inspect.isawaitable(answer) else answer)
        except Exception as error:
            log_error("a policy failed", error, run_id=self.info.run_id)
            return Deny(f"The policy failed ({type(error).__name__}), so the call was not run.")
        return strictest(answers, tool.name)


def counted(usage: RunUsage) -> Json:
    counts = {name: getattr(usage, name) for name in _COUNTED if getattr(usage, name)}
    return counts if usage.cost is None else counts | {"cost_usd_micros": round(usage.cost * 1_000_000)}


def failure(type: str, code: str, cause: BaseException | str, **data: object) -> Outcome:
    message = cause if isinstance(cause, str) else describe(cause)
    return Outcome(type, {"code": code, **data}, {"failure": {"code": code, "message": message[:MAX_FAILURE_CHARS]}})
