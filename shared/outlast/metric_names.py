"""The metrics that the functions write and the dashboard reads."""

NAMESPACE = "Outlast"
METRIC_OF_EVENT = {
    "run_started": "RunsStarted",
    "turn_completed": "Turns",
    "turn_failed": "TurnFailures",
    "tool_completed": "ToolCalls",
    "wait_opened": "WaitsOpened",
    "wait_expired": "WaitsExpired",
    "notification_failed": "WebhookFailures",
    "delivery_failed": "DeliveryFailures",
}
METRIC_OF_STATUS = {status: f"Runs{status.title()}" for status in ("completed", "stopped", "failed", "cancelled")}
OUTAGE_WAITS = "OutageWaits"
REDONE, SWEPT, STALLED, QUEUE_AGE = "StepsRedone", "TasksSwept", "StalledRuns", "QueueAgeSeconds"
