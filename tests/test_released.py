"""Programs written for the last release keep working.

`released/` holds the signatures of its public names, and the code in its docs, which test_docs.py
runs. Its stored files are beside the tests of the code that reads them.
"""

import inspect
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

SIGNATURES = json.loads((Path(__file__).parent / "released" / "signatures.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_name_takes_the_same_calls_with_the_same_defaults(name):
    found, released = resolve_name(name), SIGNATURES[name]
    if not released:
        assert name.partition(":")[2] in resolve_name(name.partition(":")[0]).__all__
        return
    today = inspect.signature(found).parameters
    for place, (argument, kind, *default) in enumerate(released):
        if kind.startswith("VAR_"):
            assert kind in [parameter.kind.name for parameter in today.values()]
            continue
        if kind == "POSITIONAL_OR_KEYWORD":
            assert (list(today).index(argument), today[argument].kind.name) == (place, kind)
        if default not in ([], ["..."]):  # The dots stand for an object.
            assert [repr(today[argument].default)] == default
    for parameter in today.values():
        if parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR_"):
            assert [parameter.name, parameter.kind.name] in released
