"""OpenAI's `response_format`, which both the routes and its batch files use."""

from typing import Any

from handler_core.errors import RequestError


def constraint_of_format(wanted: Any) -> dict[str, Any]:
    """OpenAI's `response_format` as our parameter."""
    match wanted:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json_schema": schema}
        case {"type": "json_object" | "json", "value": schema}:  # InferenceClient's spelling
            return {"json_schema": schema}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "regex", "value": pattern}:
            return {"regex": pattern}
    raise RequestError("should be of type text, json_object, or json_schema with a schema", "response_format")
