"""Put carried state back when the agent is opened, store what a step changed of it, and tell of any other change."""

import sys
import traceback
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from inspect import get_annotations
from types import NoneType
from typing import Any, get_args, get_origin

from outlast import typed
from outlast.bridge.capability_state import carried_in
from outlast.bridge.errors import describe
from outlast.engine.worker import Outcome
from outlast.engine.workflow import Json
from outlast.features.deps import Carried, DepsKept, DepsTask
from outlast.features.deps.capabilities import CarryCapabilities
from outlast.features.deps.snapshots import Path, differing, snapshot
from outlast.logs import logger
from outlast.loop.hooks import Offered, Recorded, StepHooks
from outlast.loop.step import Step, failure

_LOST = (
    "A step changed {fields} on the deps, but each step gets new deps, so the change is lost."
    " Mark a field of the deps' own class `Annotated[T, outlast.Carried]`, or keep its value in your own store."
    " A cache can have a name that begins with an underscore."
)


class KeepState(StepHooks):
    def __init__(self) -> None:
        self.kept: Json = {}
        self.after: dict[Path, object] = {}
        self.changed: dict[Path, str] = {}  # with why it could not be carried, if it is marked
        self.capabilities: CarryCapabilities | None = None

    def offer(self, step: Step) -> Offered | None:
        if carried_in(step.definition.agent.root_capability):
            self.capabilities = CarryCapabilities(DepsKept.of(step.transcript.kept).capabilities)
            step.pending.shares_state = True
        around = partial(self._watch, step) if step.definition.deps else None
        capabilities = [self.capabilities] if self.capabilities else ()
        return Offered(open_deps=around, capabilities=capabilities) if around or capabilities else None

    @asynccontextmanager
    async def _watch(self, step: Step) -> AsyncIterator[Any]:
        async with step.deps() as deps:
            with self._carrying(step, deps):
                yield deps
        if self.changed:  # only now, since a factory may save them as it closes
            with suppress(Exception):
                async with step.deps() as fresh:  # a shared list or a global object loses nothing
                    lost = differing(self.after, _snapshot(step, fresh))
                    self.changed = {path: why for path, why in self.changed.items() if path in lost}

    @contextmanager
    def _carrying(self, step: Step, deps: Any) -> Iterator[None]:
        kept, marked = DepsKept.of(step.transcript.kept), _marked(deps, step.definition.agent.deps_type)
        carried = {**DepsTask.of(step.task).carried, **kept.carried}
        step.pending.shares_state |= bool(marked)
        for name in carried.keys() & marked:
            object.__setattr__(deps, name, typed.load(carried[name], marked[name]))
        values, before = _dumped(deps, marked), _snapshot(step, deps)
        try:
            yield
        finally:
            now, self.after = _dumped(deps, marked), _snapshot(step, deps)
            stored = {name: value for name, value in now.items() if isinstance(value, dict)}
            if changed := {name: value for name, value in stored.items() if value != values[name]}:
                self.kept |= DepsKept(carried=carried | changed)
            seen = {*stored, *kept.changes_seen}
            if paths := {path for path in differing(before, self.after) if _field(path) not in seen}:
                self.kept |= DepsKept(changes_seen=sorted({*kept.changes_seen, *map(_field, paths)}))
                self.changed = {path: str(now.get(_field(path), "")) for path in paths}

    def record(self, step: Step, outcomes: Sequence[Outcome]) -> Recorded | None:
        first = outcomes[0]
        if (error := step.pending.raised) and _tripped_over_no_deps(step, error):
            why = f"A tool needs deps, but none were given. Pass `deps=` to `harness.add`. {describe(error)}"
            return Recorded(last=failure("tool_failed", "agent_error", why, position=step.position))
        if first.payload is None or first.type not in ("turn_completed", "tool_completed"):
            return None
        if self.capabilities and (left := self.capabilities.left) and left != self.capabilities.stored:
            self.kept |= DepsKept(capabilities=left)
        if self.kept:
            first.payload["kept"] = first.payload.get("kept", {}) | self.kept
        lost = {_field(path): why for path, why in self.changed.items()}
        return Recorded(events=[_tell(step, lost)]) if lost and not first.data.get("final") else None


def _snapshot(step: Step, deps: Any) -> dict[Path, object]:
    return snapshot(deps, own_package=getattr(step.definition.deps, "__module__", "").partition(".")[0])


def _field(path: Path) -> str:
    return str(path[0])[:128] if path else "deps"


def _marked(deps: Any, declared: Any) -> dict[str, Any]:
    marked = dict(_marked_in(type(deps)))  # type: ignore[arg-type]
    if any((kind.__name__, kind.__module__[:11]) == ("StateDeps", "pydantic_ai") for kind in type(deps).__mro__):
        is_generic = getattr(get_origin(declared), "__name__", "") == "StateDeps"
        marked.setdefault("state", get_args(declared)[0] if is_generic else NoneType | type(deps.state))
    return marked


@cache
def _marked_in(kind: type) -> dict[str, Any]:
    written = {name: (owner, text) for owner in kind.__mro__[::-1] for name, text in get_annotations(owner).items()}
    found = {
        name: typed.evaluated(text, vars(sys.modules[owner.__module__]))
        for name, (owner, text) in written.items()
        if "Carried" in str(text)
    }
    return {
        name: annotation for name, annotation in found.items() if Carried in getattr(annotation, "__metadata__", ())
    }


def _dumped(deps: Any, marked: dict[str, Any]) -> dict[str, Json | str]:
    """Or why it cannot be."""
    dumped: dict[str, Json | str] = {}
    for name, annotation in marked.items():
        try:
            dumped[name] = typed.dump(getattr(deps, name), annotation)
        except Exception as error:
            dumped[name] = f" `{name}` is marked, but cannot be stored: {describe(error)[:300]}"
    return dumped


def _tell(step: Step, lost: dict[str, str]) -> Outcome:
    fields = sorted(lost)[:20]
    reason = _LOST.format(fields=", ".join(f"`{name}`" for name in fields)) + "".join(lost[name] for name in fields)
    names = [name if name.isidentifier() and len(name) <= 40 else "?" for name in fields]  # a dict's key may be text
    logger.warning("a change to the deps was lost", extra={"run_id": step.info.run_id, "fields": names})
    with suppress(Warning):  # if warnings are errors, the step must still be recorded
        warnings.warn(_LOST.format(fields=", ".join(names)), RuntimeWarning, stacklevel=1)
    told = failure("deps_changed", "deps_changed", reason) if step.harness.strict_deps else Outcome("deps_changed", {})
    return replace(told, payload={**(told.payload or {}), "fields": fields, "reason": reason})


def _tripped_over_no_deps(step: Step, error: Exception) -> bool:
    declared = step.definition.agent.deps_type
    if step.definition.deps or declared in (NoneType, object) or NoneType in get_args(declared):
        return False
    if not (isinstance(error, AttributeError | TypeError) and "'NoneType'" in str(error)):
        return False
    name = getattr(error, "name", None) or ""
    is_theirs = hasattr(declared, name) or name in getattr(declared, "__annotations__", ())
    return is_theirs or "deps" in (traceback.extract_tb(error.__traceback__)[-1].line or "")
