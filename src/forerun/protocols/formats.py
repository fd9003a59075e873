"""A reply's constraint, in each server's spelling."""

from typing import Any

from forerun.errors import ForerunError, must_be
from forerun.protocols.bodies import Body, Json, optional, parse_json
from forerun.settings.call import SETTINGS
from forerun.settings.constraints import CONSTRAINTS
from forerun.settings.fields import FIELDS

_STRUCTURED = {"choice": "choices", "regex": "regex", "grammar": "grammar"}  # vLLM's names for our settings
_FIELDS = {
    name: field.setting
    for name, field in FIELDS.items()
    if field.setting and field.setting in _STRUCTURED.values()
}
_LABELS = {"name", "description", "strict"}
_ANY_OBJECT = {"type": "object"}


def constraint_settings(body: Body) -> Json:
    """Empty if the body has no format. Otherwise those that it lacks are None, which cancels a default."""
    structured = optional(body, "structured_outputs", dict) or {}
    for name, value in structured.items():
        if value and name not in ("json", "json_object", *_STRUCTURED):
            raise ForerunError(f"Forerun does not support structured_outputs.{name:.40}; leave it out.")
    found, names = _schema(body, structured), dict[str, str]()
    spellings = [(f"structured_outputs.{key}", structured.get(key), to) for key, to in _STRUCTURED.items()]
    for name, value, setting in [*spellings, *((key, body.get(key), to) for key, to in _FIELDS.items())]:
        if value not in (None, "", []):
            SETTINGS[setting].checked(name, value)
            if found.setdefault(setting, value) != value:
                raise ForerunError(f"{names[setting]} and {name} mean the same and differ; send only one.")
            names[setting] = name
    return found and dict.fromkeys(CONSTRAINTS) | found


def _schema(body: Body, structured: Body) -> Json:
    """It is None for plain text."""
    response_format = optional(body, "response_format", dict) or {}
    spellings = {
        **{name: body.get(name) for name in ("schema", "json_schema", "guided_json")},
        "structured_outputs.json": structured.get("json"),
        "response_format": _inner_schema(response_format),
    }
    given = {name: _parsed(name, value) for name, value in spellings.items() if value not in (None, "")}
    if not given:
        wants_json = structured.get("json_object") or response_format.get("type", "text") != "text"
        return {"schema": _ANY_OBJECT} if wants_json else {"schema": None} if response_format else {}
    (first, schema), *others = given.items()
    for name, other in others:
        if other != schema:
            raise ForerunError(f"{first} and {name} hold different schemas; send only one.")
    if first == "response_format" and not _is_strict(response_format):
        schema = schema | {"x-guidance": {"lenient": True, **(optional(schema, "x-guidance", dict) or {})}}
    return {"schema": schema}


def _inner_schema(response_format: Body) -> object:
    if not response_format:
        return None
    kind = response_format.get("type")
    if kind not in ("text", "json_object", "json_schema"):
        raise ForerunError("The type of response_format must be 'text', 'json_object' or 'json_schema'.")
    known = {"type", *_LABELS, *(() if kind == "text" else ("schema", "json_schema"))}
    for name, value in response_format.items():
        if name not in known and value is not None:
            raise ForerunError(f"A response_format of type {kind!r} has no field {name!r:.40}; leave it out.")
    wrapper, beside = optional(response_format, "json_schema", dict), response_format.get("schema")
    if wrapper is None:
        if kind == "json_schema" and beside is None:
            raise ForerunError("json_schema is missing in response_format; give it as an object.")
        return None if kind == "json_object" and beside == {} else beside
    # Some clients leave out the wrapper with the name.
    bare = "schema" not in wrapper and wrapper.keys() - _LABELS
    inner = wrapper if bare else wrapper.get("schema")
    if None not in (inner, beside) and inner != beside:
        raise ForerunError("response_format holds two different schemas; send only one.")
    return beside if inner is None else inner


def _is_strict(response_format: Body) -> bool:
    return any(
        optional(each, "strict", bool) for each in (response_format, response_format.get("json_schema") or {})
    )


def _parsed(name: str, value: Any) -> Json:
    """vLLM also takes a schema as a string of JSON."""
    try:
        schema = parse_json(value.encode(errors="replace")) if isinstance(value, str) else value
    except ForerunError as error:
        raise ForerunError(f"The schema in {name} cannot be read. {error}") from error
    if not isinstance(schema, dict):
        raise must_be(f"The schema in {name}", value, "a JSON Schema object")
    return schema
