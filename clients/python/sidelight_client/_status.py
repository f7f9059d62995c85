"""Turns a TaskStatus into the parameters that pick one attempt of its task."""

from collections.abc import Mapping
from typing import Any

from ._transport import Json, SidelightError

# The message travels in the URL, of which a proxy may take no more than 8 KiB.
MAX_MESSAGE_CHARACTERS = 500


def task_query(framework_id: str, task: object, *, with_reason: bool) -> Json:
    if isinstance(task, str):
        return {"framework": framework_id, "task": task}
    status = _as_mapping(task)
    if "task_id" not in status:
        raise SidelightError(
            "INVALID_ARGUMENT", f"this {type(task).__name__} has no task_id; give a TaskStatus or a task's id"
        )
    query = {
        "framework": framework_id,
        "task": _value(status, "task_id"),
        "agent": _value(status, "agent_id") or _value(status, "slave_id"),
        "run": _value(_as_mapping(status.get("container_status")), "container_id"),
        "state": status.get("state"),
        "at": status.get("timestamp") or None,
    }
    if with_reason:
        query["reason"] = status.get("reason")
        query["message"] = (status.get("message") or "")[:MAX_MESSAGE_CHARACTERS] or None
        query["healthy"] = status.get("healthy")
    return query


def _value(message: Mapping[str, Any], name: str) -> str | None:
    return _as_mapping(message.get(name)).get("value") or None


def _as_mapping(message: Any) -> Mapping[str, Any]:
    """Gives the fields that are set. An unset field of a protobuf object would read as its default."""
    if isinstance(message, Mapping):
        return message
    fields = {}
    for field, value in message.ListFields() if hasattr(message, "ListFields") else ():
        is_enum = field.enum_type is not None and isinstance(value, int)
        fields[field.name] = field.enum_type.values_by_number[value].name if is_enum else value
    return fields
