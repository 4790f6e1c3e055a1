"""Time protobuf libraries from the bytes of one step to its ids, rewards and observations.

    pip install protobuf-py cprotobuf betterproto2 pure-protobuf
    python benchmarks/link_libraries.py

"Cut down" is a library's best case: a schema of only those fields, with the floats declared as
bytes, which cannot read unpacked floats. Only our decoder also checks shapes, masks and NaN.
"""

from dataclasses import dataclass, field, make_dataclass
from functools import partial
from typing import Annotated

import betterproto2
import cprotobuf
import numpy as np
from google.protobuf import descriptor_pb2
from link_player import BEHAVIOR, step_message
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from protobuf.wkt import FileDescriptorSet
from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage
from timing import interleave, typical

from torchrl_groupstack.unity.link.decoder import Decoder, open_envelope

# Message -> (field, number, type), inner messages first. A type in a list is repeated.
SCHEMA = {
    "Floats": [("data", 1, "bytes")],
    "Sensor": [("floats", 4, "Floats")],
    "Row": [("reward", 7, "float"), ("id", 10, "int32"), ("sensors", 13, ["Sensor"])],
    "Rows": [("rows", 1, ["Row"])],
    "Entry": [("name", 1, "string"), ("rows", 2, "Rows")],
    "Step": [("entries", 2, ["Entry"])],
    "Output": [("step", 1, "Step")],
    "Envelope": [("output", 2, "Output")],
}
SCALARS = {"bytes": bytes, "float": float, "int32": int, "string": str}


def fields_of(message):
    for name, number, kind in SCHEMA[message]:
        repeated = isinstance(kind, list)
        yield name, number, kind[0] if repeated else kind, repeated


def load(files, message):
    registry = FileDescriptorSet.from_binary(files.SerializeToString()).to_registry()
    return registry.message(message).type.from_binary


def with_protobuf_py_in_full():
    files, added = descriptor_pb2.FileDescriptorSet(), set()

    def add(file):
        for dependency in file.dependencies:
            add(dependency)
        if file.name not in added:
            added.add(file.name)
            files.file.add().ParseFromString(file.serialized_pb)

    add(UnityMessageProto.DESCRIPTOR.file)
    return load(files, UnityMessageProto.DESCRIPTOR.full_name)


def with_protobuf_py():
    files = descriptor_pb2.FileDescriptorSet()
    file = files.file.add(name="step.proto", syntax="proto3")
    for message in SCHEMA:
        described = file.message_type.add(name=message)
        for name, number, kind, repeated in fields_of(message):
            entry = described.field.add(name=name, number=number, label=3 if repeated else 1)
            entry.json_name = name
            entry.type = getattr(entry, f"TYPE_{kind.upper()}", entry.TYPE_MESSAGE)
            if kind in SCHEMA:
                entry.type_name = f".{kind}"
    return load(files, "Envelope")


def with_cprotobuf():
    classes = {}
    for message in SCHEMA:
        body = {
            name: cprotobuf.Field(classes.get(kind, kind), number, False, repeated)
            for name, number, kind, repeated in fields_of(message)
        }
        body["__module__"] = __name__
        classes[message] = cprotobuf.MetaProtoEntity(message, (cprotobuf.ProtoEntity,), body)

    def parse(data):
        envelope = classes["Envelope"]()
        envelope.ParseFromString(data)
        return envelope

    return parse


def with_betterproto2():
    classes = dict(SCALARS)
    for message in SCHEMA:
        body = [
            (
                name,
                list[classes[kind]] if repeated else classes[kind],
                betterproto2.field(
                    number,
                    "message" if kind in SCHEMA else kind,
                    repeated=repeated,
                    optional=kind in SCHEMA and not repeated,
                ),
            )
            for name, number, kind, repeated in fields_of(message)
        ]
        classes[message] = make_dataclass(message, body, bases=(betterproto2.Message,), eq=False)
    return classes["Envelope"].parse


def with_pure_protobuf():
    classes = dict(SCALARS)
    for message in SCHEMA:
        body = {"__annotations__": {}}
        for name, number, kind, repeated in fields_of(message):
            hint = list[classes[kind]] if repeated else classes[kind]
            body["__annotations__"][name] = Annotated[hint, Field(number)]
            body[name] = field(default_factory=list if repeated else classes[kind])
        classes[message] = dataclass(type(message, (BaseMessage,), body))
    return classes["Envelope"].loads


def gather(envelope):
    rows = envelope.output.step.entries[0].rows.rows
    floats = bytearray().join([row.sensors[0].floats.data for row in rows])
    return (
        np.array([row.id for row in rows], np.int32),
        np.array([row.reward for row in rows], np.float32),
        np.frombuffer(floats, np.float32).reshape(len(rows), -1),
    )


def gather_lists(rows, floats):
    return (
        np.array([row.id for row in rows], np.int32),
        np.array([row.reward for row in rows], np.float32),
        np.array([floats(row.observations[0]).data for row in rows], np.float32),
    )


def google(data):
    rows = UnityMessageProto.FromString(data).unity_output.rl_output.agentInfos[BEHAVIOR].value
    return gather_lists(rows, lambda sensor: sensor.float_data)


def protobuf_py(parse, data):
    rows = parse(data).unity_output.rl_output.agentInfos[BEHAVIOR].value
    return gather_lists(rows, lambda sensor: sensor.observation_data.value)


def cut_down(parse, data):
    return gather(parse(data))


def ours(decoder, data):
    steps, _ = decoder.decode(open_envelope(data)).steps[BEHAVIOR]
    return steps.agent_id, steps.reward, steps.obs[0]


def main():
    readers = {
        "protobuf": google,
        "protobuf-py": partial(protobuf_py, with_protobuf_py_in_full()),
        "protobuf-py, cut down": partial(cut_down, with_protobuf_py()),
        "cprotobuf, cut down": partial(cut_down, with_cprotobuf()),
        "betterproto2, cut down": partial(cut_down, with_betterproto2()),
        "pure-protobuf, cut down": partial(cut_down, with_pure_protobuf()),
    }
    columns = {}
    for agents, size in [(12, 8), (128, 8), (32, 336), (1024, 8)]:
        data, decoder = step_message(agents, (size,)), Decoder(1 << 28)
        ours(decoder, step_message(agents, (size,), with_spec=True))
        rivals = {name: partial(read, data) for name, read in readers.items()}
        rivals["ours"] = partial(ours, decoder, data)
        for call in rivals.values():
            np.testing.assert_equal(call(), google(data))
        columns[f"{agents} x {size}"] = interleave(rivals, seconds=4)
    print("| decoder |", " | ".join(columns), "|\n" + "|---" * 5 + "|")
    for name in rivals:
        print(f"| {name} |", " | ".join(typical(times[name]) for times in columns.values()), "|")


if __name__ == "__main__":
    main()
