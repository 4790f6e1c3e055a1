"""The messages that are rare or small enough for protobuf's runtime, with the fields that we use.

They are described at import. Generated code would tie us to a few releases of protobuf, and
would clash with mlagents-envs' own.
"""

from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.unity.link.wire import corrupt

with needs_extra("link"):
    from google.protobuf import descriptor_pb2, message, message_factory

API_VERSION = "1.5.0"
CAPABILITIES = (
    "baseRLCapabilities",
    "concatenatedPngObservations",
    "compressedChannelMapping",
    "hybridActions",
    "trainingAnalytics",
    "variableLengthObservation",
    "multiAgentGroups",
)
ALL_CAPABILITIES = dict.fromkeys(CAPABILITIES, True)

# Each field's number, name and type. An enum is an int32 on the wire.
FIELDS: dict[str, list[tuple[int, str, str]]] = {
    "UnityMessage": [
        (1, "header", "Header"),
        (2, "unity_output", "UnityOutput"),
        (3, "unity_input", "UnityInput"),
    ],
    "Header": [(1, "status", "int32")],
    "UnityOutput": [(2, "rl_initialization_output", "UnityRLInitializationOutput")],
    "UnityInput": [(2, "rl_initialization_input", "UnityRLInitializationInput")],
    "UnityRLInitializationOutput": [
        (1, "name", "string"),
        (2, "communication_version", "string"),
        (5, "brain_parameters", "BrainParameters[]"),
        (7, "package_version", "string"),
        (8, "capabilities", "UnityRLCapabilities"),
    ],
    "UnityRLInitializationInput": [
        (1, "seed", "int32"),
        (2, "communication_version", "string"),
        (3, "package_version", "string"),
        (4, "capabilities", "UnityRLCapabilities"),
        (5, "num_areas", "int32"),
    ],
    "UnityRLCapabilities": [(i, name, "bool") for i, name in enumerate(CAPABILITIES, 1)],
    "BrainParameters": [
        (3, "vector_action_size_deprecated", "int32[]"),
        (6, "vector_action_space_type_deprecated", "int32"),
        (7, "brain_name", "string"),
        (8, "is_training", "bool"),
        (9, "action_spec", "ActionSpec"),
    ],
    "ActionSpec": [
        (1, "num_continuous_actions", "int32"),
        (2, "num_discrete_actions", "int32"),
        (3, "discrete_branch_sizes", "int32[]"),
    ],
    "AgentInfo": [(7, "reward", "float"), (8, "done", "bool"), (9, "max_step_reached", "bool")],
    "Observation": [
        (1, "shape", "int32[]"),
        (2, "compression_type", "int32"),
        (5, "compressed_channel_mapping", "int32[]"),
        (6, "dimension_properties", "int32[]"),
        (7, "observation_type", "int32"),
        (8, "name", "string"),
    ],
    "AgentAction": [
        (1, "vector_actions_deprecated", "float[]"),
        (6, "continuous_actions", "float[]"),
        (7, "discrete_actions", "int32[]"),
    ],
    "DemonstrationMeta": [
        (1, "api_version", "int32"),
        (2, "demonstration_name", "string"),
        (3, "number_steps", "int32"),
        (4, "number_episodes", "int32"),
        (5, "mean_reward", "float"),
    ],
}


def _classes() -> dict[str, Any]:
    package = "torchrl_groupstack"
    file = descriptor_pb2.FileDescriptorProto(name=package, package=package, syntax="proto3")
    for owner, fields in FIELDS.items():
        described = file.message_type.add(name=owner)
        for number, name, kind in fields:
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            if (kind := kind.removesuffix("[]")) in FIELDS:
                of_type = {"type": "TYPE_MESSAGE", "type_name": f".{package}.{kind}"}
            else:
                of_type = {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=number, label=label, **of_type)
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{package}.{name}"] for name in FIELDS}


CLASSES = _classes()
UnityMessage, UnityInput = CLASSES["UnityMessage"], CLASSES["UnityInput"]
InitializationOutput = CLASSES["UnityRLInitializationOutput"]
BrainParameters, Observation = CLASSES["BrainParameters"], CLASSES["Observation"]
AgentInfo, AgentAction = CLASSES["AgentInfo"], CLASSES["AgentAction"]
DemonstrationMeta = CLASSES["DemonstrationMeta"]

OK = UnityMessage(header={"status": 200}).SerializeToString()
GOODBYE = UnityMessage(header={"status": 400}).SerializeToString()
UNREADABLE = (message.DecodeError, UnicodeError, RecursionError)  # The last two in pure Python.


def parse(kind: Any, data: bytes | memoryview, what: str) -> Any:
    try:
        return kind.FromString(bytes(data))
    except UNREADABLE as error:
        raise corrupt(f"{what} cannot be read ({error})") from error
