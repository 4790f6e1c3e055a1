"""Our schema against the classes that Unity generated from its own."""

import pkgutil
from importlib import import_module

import pytest
from mlagents_envs import communicator_objects

from torchrl_groupstack.unity.link import schema

STOCK = {
    name: described
    for module in pkgutil.iter_modules(communicator_objects.__path__)
    if module.name.endswith("_pb2")
    for name, described in import_module(
        f"{communicator_objects.__name__}.{module.name}"
    ).DESCRIPTOR.message_types_by_name.items()
}


def on_the_wire(field):
    kind = field.TYPE_INT32 if field.type == field.TYPE_ENUM else field.type
    inner = field.message_type and field.message_type.name.removesuffix("Proto")
    return field.number, kind, field.label, inner


@pytest.mark.parametrize("name", schema.FIELDS)
def test_each_field_is_unitys(name):
    theirs = STOCK[f"{name}Proto"].fields_by_name
    for field in schema.CLASSES[name].DESCRIPTOR.fields:
        assert on_the_wire(field) == on_the_wire(theirs[field.name])
