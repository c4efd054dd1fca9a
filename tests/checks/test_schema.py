import json

import jsonschema_rs
import pytest

from spanvet.checks.base import TYPES
from support import cli


@pytest.fixture(scope="module")
def schema():
    return json.loads(cli("schema").stdout)


def test_every_type_is_offered_and_described(schema):
    jsonschema_rs.meta.validate(schema)
    offered = schema["$defs"]["Check"]["properties"]["type"]["anyOf"]
    assert {kind["const"] for kind in offered if kind["description"]} == set(TYPES)


@pytest.mark.parametrize(
    ("check", "is_valid"),
    [
        ({"type": "contains", "text": [42, "a"], "turns": "last"}, True),
        ({"type": "json", "schema": "reply.json"}, True),
        ({"type": "python", "function": "own.py:polite"}, True),
        ({"type": "contains"}, False),
        ({"type": "contains", "text": "a", "max": 3}, False),
        ({"type": "length", "max": "long"}, False),
        ({"type": "containz"}, False),
        ({"text": "a"}, False),
    ],
)
def test_checks_are_validated_at_any_depth(schema, check, is_valid):
    inner = {"type": "any", "checks": [{"type": "not", "check": check}]}
    for config in (check, inner, {"type": "json", "when": inner}):
        assert jsonschema_rs.is_valid(schema, {"checks": [config], "prices": None}) == is_valid
