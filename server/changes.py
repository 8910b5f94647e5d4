"""What a reply lists, so that nothing is changed in silence."""

from dataclasses import dataclass
from enum import StrEnum, auto


class ChangeKind(StrEnum):
    """Every kind of change. Its value is its name in lower case, which replies show and the store keeps."""

    # The planner
    VALUE_APPENDED = auto()
    LINES_APPENDED = auto()
    TEXT_FLOATED = auto()
    OLD_TEXT_KEPT = auto()
    TOOL_APPENDED = auto()
    TOOL_KEPT_AND_MASKED = auto()
    ALLOWED_TOOLS_APPENDED = auto()
    TOOL_ORDER_KEPT = auto()
    FIRST_SPELLING_KEPT = auto()
    GENERATED_TOKENS_KEPT = auto()
    REASONING_KEPT = auto()
    CONTROL_TOKEN_AS_TEXT = auto()
    VARYING_PART_MOVED = auto()
    SERVED_PLAINLY = auto()
    # Protocols, masks and routes
    HOSTED_TOOL_IGNORED = auto()
    HOSTED_ITEM_IGNORED = auto()
    CUSTOM_GRAMMAR_NOT_ENFORCED = auto()
    CONTENT_REPLACED = auto()
    ARGUMENTS_REPAIRED = auto()
    FIELD_IGNORED = auto()
    DROPPED_BY_TEMPLATE = auto()
    RESULTS_REORDERED = auto()
    RESULT_LABELLED = auto()
    HISTORY_TRUNCATED = auto()
    SCHEMA_VIOLATED = auto()
    ROUTED = auto()
    ROUTE_KEPT = auto()
    EFFORT_ADJUSTED = auto()
    THOUGHT_ENDED = auto()
    # Context reduction
    RESULT_OFFLOADED = auto()
    ARGUMENTS_OFFLOADED = auto()
    REASONING_CLEARED = auto()
    HISTORY_SUMMARISED = auto()
    GOAL_RECITED = auto()
    RESULT_VARIED = auto()
    SERVER_TOOLS_ADDED = auto()
    SERVER_STEP = auto()
    CONTEXT_NOT_REDUCED = auto()
    SUMMARY_FAILED = auto()
    STORE_FAILED = auto()
    # Workspaces and steering
    WORKSPACE_IN_HEAD = auto()
    WORKSPACE_EDIT_APPENDED = auto()
    WORKSPACE_EMPTY = auto()
    TASKS_RECITED = auto()
    FILES_ATTACHED = auto()
    FILE_NOT_FOUND = auto()
    FILE_LEFT_OUT = auto()
    FILE_WRITTEN = auto()
    FILE_REPLACED = auto()
    STEERED = auto()
    STEER_DEFERRED = auto()


@dataclass(frozen=True)
class Change:
    """Something that the model sees, or may do, differently from what the request said."""

    kind: ChangeKind
    where: str
