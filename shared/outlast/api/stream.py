"""A page of a run's stream: its events, its live items and, in the full stream, those of its children."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from outlast import wire
from outlast.api import views
from outlast.api.details import Details
from outlast.api.paging import fitting
from outlast.api.resolver import request
from outlast.engine import history, previews, runs
from outlast.engine.change import NoSuchRun
from outlast.engine.rows import Run, StoredEvent
from outlast.engine.workflow import Json
from outlast.loop.live import as_plain_text
from outlast.loop.state import LOOP

ITEMS_PER_PAGE = 200
MAX_FOLLOWED = 32  # children at once, since a cursor names each. The items of any other come when it ends.
_PLACE = r"[0-9]{1,9}(\.[0-9]{1,9}){3}"  # the last event, then the last preview's place
CURSOR = rf"^{_PLACE}$|^{_PLACE}(~(:[A-Za-z0-9_-]{{1,40}}){{1,16}}~{_PLACE}){{1,{2 * MAX_FOLLOWED}}}$"
_START = (0, *previews.START)


def page(run_id: str, cursor: str, *, live: bool, full: bool) -> wire.EventPage:
    if not (run := runs.find(request.engine, run_id)):
        raise NoSuchRun(run_id)
    pairs = ["", *cursor.split("~")]
    places = {run_id + name: (*map(int, at.split(".")),) for name, at in zip(pairs[::2], pairs[1::2], strict=True)}
    reader = _Reader(run_id, places if full else {run_id: places[run_id]}, live, full)
    items = fitting(islice(reader.items(run), ITEMS_PER_PAGE))
    return wire.EventPage.model_validate({"events": items, "status": views.as_it_stands(request.engine, run).status})


@dataclass
class _Reader:
    top: str
    places: dict[str, tuple[int, ...]]  # in each run that it follows
    live: bool
    full: bool
    for_an_operator: bool = field(default_factory=lambda: hasattr(request, "key") and request.key.role == "operator")

    @property
    def _cursor(self) -> str:
        return "~".join(f"{id.removeprefix(self.top)}~{'.'.join(map(str, at))}" for id, at in self.places.items())[1:]

    def items(self, run: Run) -> Iterator[wire.Event]:
        """A run is read before its children, so all that one did comes before the event that reports its end."""
        for child in [id for id in self.places if id.rpartition(":")[0] == run.id]:
            yield from self._of_child(child)
        engine, (after, *place), details = request.engine, self.places[run.id], Details(request.engine, run)
        after = after if run.workflow == LOOP else max(after, history.first_sequence(engine, run.id) - 1)
        through = min(run.sequence, after + ITEMS_PER_PAGE)
        for event in history.read(engine, run.id, after, through) if through > after else ():
            if self.full and "child" in event.data:
                yield from self._follow(f"{run.id}:{event.data['child']}", event)
            self.places[run.id] = (event.sequence, *place)
            more = details.of(event) if self.full and run.workflow == LOOP else {}
            yield views.event(engine, run, event, self._cursor, more, for_an_operator=self.for_an_operator)
            if event.type == "child_started" and (child := f"{run.id}:{event.data['child']}") in self.places:
                yield from self._of_child(child)
        if self.live and through == run.sequence and not run.ended_at:
            since, attempt, number = place
            for each in previews.read(
                engine, run.id, (since, attempt, number), through, ITEMS_PER_PAGE, details=self.full
            ):
                self.places[run.id] = (through, *each.place)
                where: Json = {"run_id": run.id, "thread_id": run.thread_id, "sequence": through, "at": each.at}
                yield wire.Event(**where, cursor=self._cursor, **each.value if self.full else as_plain_text(each.value))

    def _follow(self, child: str, event: StoredEvent) -> Iterator[wire.Event]:
        if event.type == "child_started" and len(self.places) <= MAX_FOLLOWED and _shown(child):
            self.places[child] = _START
        elif event.type == "child_changed" and "stop" in event.data:
            if child not in self.places:
                self.places[child] = _START
                yield from self._of_child(child)
            self.places = {id: at for id, at in self.places.items() if not f"{id}:".startswith(f"{child}:")}

    def _of_child(self, id: str) -> Iterator[wire.Event]:
        if child := _shown(id):
            yield from self.items(child)


def _shown(id: str) -> Run | None:
    """Not a draw or a score, whose answers nobody has chosen, nor a delivery."""
    run = runs.find(request.engine, id)
    return run if run and (run.workflow, run.purpose) == (LOOP, "agent") else None
