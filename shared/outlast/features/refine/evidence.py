"""What a proposer, a composer or a selector reads: rollouts under ids that say nothing of who made them."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from outlast.engine.workflow import Json
from outlast.features.kinds.overlay import Overlay
from outlast.features.refine.diffs import answer_of
from outlast.features.refine.recording import Recording
from outlast.loop.names import DEFAULT_MODEL
from outlast.loop.state import labels_in
from outlast.loop.stored import LoopTask

MAX_FILE_BYTES = 256 * 1024
_RECORDED = ("arguments", "result", "output")
_IN_A_POOL = (
    "stop",
    "output",
    "error",
    "first_divergence",
    "end_diverged",
    "turns",
    "replayed",
    "stubbed",
    "candidate_verdict",
)


def pool_id(seed: int, source: str, digest: str) -> str:
    return "c-" + hashlib.sha256(f"{seed} {source} {digest}".encode()).hexdigest()[:16]


class Redactor:
    """Hides models' names and candidates' digests."""

    def __init__(self, names: Iterable[str | None], digests: Iterable[str], placeholder: str) -> None:
        hidden = sorted({*filter(None, names), *digests} - {DEFAULT_MODEL}, key=lambda text: (-len(text), text))
        self._pattern = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, hidden)) or '(?!)'})(?![^\W_])", re.I)
        self._placeholder = placeholder

    def text(self, text: str) -> str:
        return self._pattern.sub(self._placeholder, text)

    def value(self, value: object, *, is_recorded: bool = False) -> object:
        """Our own keys stay. Recorded ones are hidden too, in pairs, since two may then read the same."""
        if is_recorded and isinstance(value, dict) and any(map(self._pattern.search, value)):
            value = [[name, each] for name, each in value.items()]
        if isinstance(value, dict):
            return {
                name: self.value(each, is_recorded=is_recorded or name in _RECORDED) for name, each in value.items()
            }
        if isinstance(value, list):
            return [self.value(each, is_recorded=is_recorded) for each in value]
        return self.text(value) if isinstance(value, str) else value


def anonymous(evaluation: Json, redactor: Redactor) -> Json:
    return {name: redactor.value(evaluation.get(name), is_recorded=name in _RECORDED) for name in _IN_A_POOL}


def pool_text(pool: Json) -> str:
    return "".join(f"# {id}\n\n{_fenced(entry)}" for id, entry in pool.items())


@dataclass
class Entry:
    id: str
    overlay: Overlay
    evaluation: Json
    rollouts: Sequence[Recording]  # the evaluation's, and then the probe's if it had one


def bundle(
    mission: str, source: Recording, current: Overlay, entries: Sequence[Entry], routes: Iterable[str]
) -> dict[str, str]:
    """Files by path."""
    recordings = [source, *(rollout for entry in entries for rollout in entry.rollouts)]
    names = [*routes, *(name for recording in recordings for name in recording.model_names)]
    redactor = Redactor(names, (entry.overlay.digest for entry in entries), "[hidden]")
    pages = {
        "task": "# The task\n\n" + _fenced(redactor.value(LoopTask.of(source.task).input, is_recorded=True)),
        "rollouts/source": _rollout(source, redactor),
    }
    for entry in sorted(entries, key=lambda entry: entry.id):
        titles = ("# Replayed on recorded tool results\n\n", "# Run live\n\n")
        pages[f"rollouts/{entry.id}"] = "".join(
            t + _rollout(r, redactor) for t, r in zip(titles, entry.rollouts, strict=False)
        )
        pages[f"diffs/{entry.id}"] = (
            f"# What it changes\n\n{_fenced(redactor.value(entry.overlay.changes_from(current)))}"
            f"# Against the source\n\n{_fenced(anonymous(entry.evaluation, redactor))}"
        )
    files = {path: part for stem, text in pages.items() for path, part in _split(stem, text)}
    files["overlay/current.json"] = json.dumps(current.parts, indent=1, ensure_ascii=False)
    files["flow_labels.json"] = json.dumps(labels_of(recordings))
    return {"MISSION.md": f"{mission}\n\nThe files:\n" + "".join(f"- {path}\n" for path in files), **files}


def labels_of(recordings: Iterable[Recording]) -> list[str]:
    return sorted({label for recording in recordings for label in labels_in(recording.run.state)})


def _rollout(recording: Recording, redactor: Redactor) -> str:
    pieces = []
    for number, turn in enumerate(recording.turns):
        calls = [
            {
                "tool": call.tool,
                "arguments": call.arguments,
                "decision": call.decision,
                "result": call.parts[0]["content"],
            }
            for call in turn.calls
        ]
        shown = {name: value for name, value in (("user", turn.steers), ("text", turn.text), ("calls", calls)) if value}
        pieces.append(f"## Turn {number}\n\n{_fenced(redactor.value(shown))}")
    end = {"stop": recording.stop, "answer": answer_of(recording), **recording.result.get("failure", {})}
    return "".join(pieces) + f"## End\n\n{_fenced(redactor.value(end))}"


def _fenced(value: object) -> str:
    """As JSON, in which no line can begin with a fence or a heading, wherever a file is split."""
    return f"```json\n{json.dumps(value, indent=1, ensure_ascii=False)}\n```\n\n"


def _split(stem: str, text: str) -> Iterator[tuple[str, str]]:
    if len(data := text.encode()) <= MAX_FILE_BYTES:
        yield f"{stem}.md", text
        return
    start, number = 0, 1
    while part := data[start : start + MAX_FILE_BYTES].decode(errors="ignore"):
        yield f"{stem}.part-{number:03}.md", part
        start, number = start + len(part.encode()), number + 1
