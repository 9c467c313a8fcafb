"""Say when a run's follow-up will never come."""

from outlast.api.hooks import ApiHooks
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.followups import FollowupFacts
from outlast.loop.stored import facts_in


class FollowupsApi(ApiHooks):
    def summary(self, run: Run) -> Json:
        booked = FollowupFacts.of(facts_in(run.state)).booking
        return {"followup_dropped": bool(booked and run.ended_at and run.status != "completed")}
