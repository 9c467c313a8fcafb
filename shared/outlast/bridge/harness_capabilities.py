"""Which of pydantic-ai-harness's capabilities can run in steps.

They also keep state in toolsets, stores and files, where `for_run` does not show it. So they are let in by name.
"""

from typing import Any

from outlast.bridge.capability_state import harness_class, how_to_carry

# These keep nothing that a later step needs. `capability_state` has those whose state is carried.
_STATELESS = {
    "AdaptiveReasoning",
    "AnnounceCurrentTime",
    "AnnounceWorkingDirectory",
    "AskUser",
    "ClampOversizedMessages",
    "ClearToolResults",
    "CompactOnRequest",
    "DayAI",
    "DeduplicateFileReads",
    "FallbackCompaction",
    "GitHub",
    "Goal",
    "Grain",
    "InContextCompaction",
    "InputGuardrail",
    "LabelCrossModelHistory",
    "Linear",
    "LogfireMCP",
    "Notion",
    "Ordinal",
    "OutputGuardrail",
    "PostHog",
    "Pylon",
    "RelevanceCompaction",
    "RepairToolArguments",
    "RepoContext",
    "ReportContextUsage",
    "ReportRemainingBudget",
    "ReportToolErrors",
    "Skills",
    "Slack",
    "SlidingWindowCompaction",
    "SubAgents",
    "SummarizingCompaction",
    "TieredCompaction",
    "ToolCallJudge",
    "ToolGuardrail",
    "WarnNearLimits",
    "WrapUpAtLimits",
}
_LIVE = "it holds live tasks or processes, which end with the step"
_DISK = "it keeps files on a worker's disk, and the next step may run on another"
_MEMORY = "what it keeps in a worker's memory cannot be carried to the next step"
_STORE = "its store may be in a worker's memory or on its disk, and the next step may run on another"
_UNSEEN = "a sub-agent would call this agent's tools unseen by its policy"
_APPROVES = "approvals go to Outlast first, so it would never be asked"
_UNTESTED = "it is not tested in steps, and may keep state in a worker's memory or on its disk"

_REFUSED_OPTIONS = {
    "CompactOnRequest": {"max_per_run": _MEMORY},
    "FallbackCompaction": {"background_start": _LIVE},
    "RepoContext": {"nested_traversal": _MEMORY},
    "SubAgents": {
        "inherit_tools": _UNSEEN,
        "include_self": _UNSEEN,
        "task_control": _LIVE,
        "dynamic_agents": _MEMORY,
        "forward_deferred_calls": _MEMORY,
    },
}
_SHARED_STORE = "it with a `store` that all workers share"
_POLICY = "a `policy`"
_REFUSED = {
    "ApprovalReviewer": (_APPROVES, _POLICY),
    "BackgroundTools": (_LIVE, "`read_only` tools, which run side by side, or a client tool"),
    "CapabilityCreation": (_DISK, "`skills`"),
    "CodeMode": (_MEMORY, "plain tools, or tell the model that variables do not outlive a call"),
    "DenyUnanswered": (_APPROVES, "`approval_timeout`"),
    "FileSystem": (_DISK, "it on a file system that all workers share"),
    "Memory": (_STORE, f"{_SHARED_STORE}, such as `PostgresMemoryStore`"),
    "Permissions": (_MEMORY, _POLICY),
    "Planning": (_STORE, f"it with no `store`, or {_SHARED_STORE}, such as `PostgresPlanStore`"),
    "PruneToolResults": ("it rewrites the history in a tool step, which records only its result", "`ClearToolResults`"),
    "ResetCompaction": (_STORE, "`context_reset`"),
    "Shell": (_LIVE, "a tool that runs commands in a sandbox outside the worker"),
    "SpendLimits": (_STORE, f"`usage_limits`, or {_SHARED_STORE}"),
    "StepPersistence": (_STORE, "the run's own events and messages"),
    "ToolBridge": ("it hides from Outlast which tool a call is for, and so its `metadata`", "`defer_loading=True`"),
    "ToolOutputLimits": (_DISK, f"`tool_output_limit`, or {_SHARED_STORE}"),
    "TrajectoryJudge": (_LIVE, "`ToolCallJudge` or `Goal`"),
    "WarnOnCacheBusts": (_MEMORY, "the cache tokens in a run's `usage`"),
    "WorkLog": (_STORE, _SHARED_STORE),
}


def objection_in_harness(capability: Any) -> str | None:
    """Why it cannot run in steps and what to use instead, if it is one of theirs that is not let in."""
    if not (kind := harness_class(capability)):
        return None
    for option, cause in _REFUSED_OPTIONS.get(kind.__name__, {}).items():
        if value := getattr(capability, option, None):
            return f"{cause}. Use it with `{option}={False if value is True else None}`"
    if kind.__name__ in _STATELESS or how_to_carry(capability):
        return None
    return "{}. Use {}".format(*_REFUSED[kind.__name__]) if kind.__name__ in _REFUSED else _UNTESTED


def answers_its_own_calls(capability: Any) -> bool:
    """Since 0.81 `AskUser` defers a question even if it has an `answerer`. That is no call for a client."""
    kind = harness_class(capability)
    return kind is not None and kind.__name__ == "AskUser" and capability.answerer is not None


def without_what_sub_agents_add(options: dict[str, Any]) -> dict[str, Any]:
    """Since 0.81 each delegate's `agent.run` is given a recorder and a workspace, even an absent one."""
    kinds = [harness_class(each) for each in options.get("capabilities") or ()]
    if [kind and kind.__name__ for kind in kinds] != ["ServingModelRecorder"]:
        return options
    has_workspace = getattr(options.get("workspace"), "attached", False)
    return options | {"capabilities": None, "workspace": options["workspace"] if has_workspace else None}
