"""The OpenRPC description of the protocol."""

import inspect
import re
from functools import cache
from typing import Any

import msgspec

from agentcelld.protocol.changes import Entry
from agentcelld.protocol.methods import METHODS
from agentcelld.protocol.policy import Policy
from agentcelld.protocol.version import VERSION

_REFERENCE = "#/components/schemas/{name}"
_ANCHORS = {r"\A": "^", r"\Z": "$"}  # In ECMA-262, `$` does not match before a final newline.


def _for_ecma(schema: Any) -> Any:
    """Rewrite a schema's patterns from Python's dialect into ECMA-262, which JSON Schema prescribes."""
    if isinstance(schema, list | tuple):
        return list(map(_for_ecma, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {key: _for_ecma(value) for key, value in schema.items()}
    if isinstance(pattern := schema.get("pattern"), str):
        converted["pattern"] = re.sub(r"\\.", lambda escape: _ANCHORS.get(escape[0], escape[0]), pattern)
    return converted


@cache
def describe() -> dict[str, Any]:
    kinds = [
        Policy,
        Entry,
        *(params for params, _ in METHODS.values()),
        *(result for _, result in METHODS.values()),
    ]
    references, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    references, schemas = _for_ecma(references), _for_ecma(schemas)
    methods = []
    for (name, (params, _)), result in zip(METHODS.items(), references[-len(METHODS) :], strict=True):
        schema = schemas.pop(params.__name__)
        fields = [
            {
                "name": field,
                "required": field in schema["required"],
                "schema": references[0] if field == "policy" else form,
            }
            for field, form in schema["properties"].items()
        ]
        methods.append(
            {
                "name": name,
                "description": inspect.getdoc(params),
                "paramStructure": "by-name",
                "params": sorted(fields, key=lambda field: not field["required"]),
                "result": {"name": "result", "schema": result},
            }
        )
    return {
        "openrpc": "1.3.2",
        "info": {"title": "AgentCell", "version": VERSION},
        "methods": methods,
        "components": {"schemas": schemas},
    }
