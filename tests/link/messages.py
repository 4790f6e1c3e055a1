"""Messages for the link's tests: built by protobuf, read from recordings, or re-encoded oddly."""

import io
import struct
import zlib

import numpy as np
from h2.connection import H2Connection
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from PIL import Image

EXCHANGE = "/communicator_objects.UnityToExternalProto/Exchange"
NAME = "Probe?team=0"
EMPTY = UnityMessageProto(header={"status": 200}).SerializeToString()
GOODBYE = UnityMessageProto(header={"status": 400}).SerializeToString()


def hello(version="1.5.0", package=""):
    start = {"communication_version": version, "capabilities": {"baseRLCapabilities": True}}
    start["package_version"] = package
    output = {"rl_initialization_output": start}
    return UnityMessageProto(header={"status": 200}, unity_output=output).SerializeToString()


def vector(values, **fields):
    values = np.asarray(values, np.float32)
    return {"shape": values.shape, "float_data": {"data": values.ravel().tolist()}, **fields}


def camera(shape, data, mapping=(), **fields):
    return {
        "shape": shape,
        "compression_type": 1,
        "compressed_data": data,
        "compressed_channel_mapping": mapping,
        **fields,
    }


def row(agent_id, *sensors, **fields):
    return {"id": agent_id, "observations": sensors, **fields}


def brain(name=NAME, continuous=2, branches=()):
    actions = {
        "num_continuous_actions": continuous,
        "num_discrete_actions": len(branches),
        "discrete_branch_sizes": branches,
    }
    return {"brain_name": name, "action_spec": actions}


def proto(rows, brains=(), side_channel=b""):
    """`rows` maps each behaviour to its rows, or is a list of those of the one named `NAME`."""
    message = UnityMessageProto(header={"status": 200})
    output = message.unity_output
    output.rl_output.side_channel = side_channel
    for name, entries in (rows if isinstance(rows, dict) else {NAME: rows}).items():
        infos = output.rl_output.agentInfos[name]
        infos.MergeFrom(type(infos)(value=entries))
    if brains:
        start = output.rl_initialization_output
        start.MergeFrom(type(start)(brain_parameters=brains))
    return message


def later(rows, **options):
    return proto(rows, **options).SerializeToString()


def first(rows, **actions):
    return later(rows, brains=[brain(**actions)])


class Client:
    """The player's end of HTTP/2, for calls that no gRPC library would make."""

    def __init__(self):
        self.h2 = H2Connection()
        self.h2.initiate_connection()

    def call(self, message, size=None, compressed=0, path=EXCHANGE, end=True):
        stream = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        self.h2.send_headers(stream, headers.items())
        prefix = struct.pack(">BI", compressed, len(message) if size is None else size)
        self.h2.send_data(stream, prefix + message, end_stream=end)
        return self.h2.data_to_send()


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(stream, "PNG")
    return stream.getvalue()


def raw_png(height, width, stream, *extra_chunks, depth=8, colour=2, interlace=0):
    """A PNG with right checksums, whatever it holds."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace)
    chunks = [b"IHDR" + header, *extra_chunks, b"IDAT" + stream, b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def delimited(data, at):
    size = shift = 0
    while data[at] & 0x80:
        size, shift, at = size | (data[at] & 0x7F) << shift, shift + 7, at + 1
    end = at + 1 + (size | data[at] << shift)
    return data[at + 1 : end], end


def read_trace(path):
    """Give Unity's messages after the handshake, each with Python's reply if it got one."""
    data, at, turns = path.read_bytes(), 0, []
    while at < len(data):
        turn, at = delimited(data, at)
        turns.append(turn)
    return list(zip(turns[4::2], [*turns[5::2], None], strict=False))


def read_demo(path, rows_per_message):
    """Give messages that hold the recording's rows, in the very bytes that Unity wrote."""
    data = path.read_bytes()
    steps = DemonstrationMetaProto.FromString(delimited(data, 0)[0]).number_steps
    parameters, at = delimited(data, 33)
    name = BrainParametersProto.FromString(parameters).brain_name
    rows = []
    for _ in range(steps):
        pair, at = delimited(data, at)
        assert (
            AgentInfoActionPairProto.DESCRIPTOR.fields_by_number[pair[0] >> 3].name == "agent_info"
        )
        rows.append(field(1, delimited(pair, 1)[0]))
    for start in range(0, steps, rows_per_message):
        specs = b"" if start else field(2, field(5, parameters))
        yield around(b"".join(rows[start : start + rows_per_message]), name) + field(2, specs)


def around(rows, name=NAME):
    """Give a message whose list of rows is these bytes."""
    return EMPTY + field(2, field(1, field(2, field(1, name.encode()) + field(2, rows))))


def number(value, spare=0):
    value %= 1 << 64
    size = min(10, max(1, -(-value.bit_length() // 7)) + spare)
    return bytes(value >> 7 * i & 0x7F | (i < size - 1) << 7 for i in range(size))


def field(index, payload, spare=0):
    return number(index << 3 | 2) + number(len(payload), spare) + payload


def scramble(message, rng):
    """Encode a message in one of the many other ways that protobuf allows."""
    queues = [_encodings(message, each, rng) for each in message.DESCRIPTOR.fields]
    queues.append([_unknown(rng) for _ in range(rng.choice((0, 0, 1, 3)))])
    # Fields are shuffled, but the pieces of each keep their order.
    turns = [queue for queue in queues for _ in queue]
    rng.shuffle(turns)
    return b"".join(queue.pop(0) for queue in turns)


def _encodings(message, described, rng):
    value, index = getattr(message, described.name), described.number
    repeated = described.label == described.LABEL_REPEATED
    if (described.containing_oneof or described.message_type) and not repeated:  # noqa: SIM102
        if not message.HasField(described.name):
            return []
    if described.message_type:
        if described.message_type.GetOptions().map_entry:
            value = [value.GetEntryClass()(key=key, value=value[key]) for key in value]
        if repeated:
            return [field(index, scramble(each, rng), rng.choice((0, 0, 2))) for each in value]
        # An embedded message may come in several pieces, which are merged.
        pieces = [b"", scramble(value, rng), b""]
        return [field(index, piece) for piece in pieces[rng.randint(0, 1) : rng.randint(2, 3)]]
    values = list(value) if repeated else [value] if value or rng.random() < 0.5 else []
    if described.type in (described.TYPE_STRING, described.TYPE_BYTES):
        return [field(index, each.encode() if isinstance(each, str) else each) for each in values]
    if described.type == described.TYPE_FLOAT:
        kind, items, stale = 5, [struct.pack("<f", each) for each in values], b"\0\0\x80\x3f"
    else:
        kind, items, stale = 0, [number(each, rng.choice((0, 0, 1))) for each in values], b"\1"
    single = number(index << 3 | kind)
    if not repeated:  # Of two values, the later stands.
        return [single + stale] * (len(items) * rng.randint(0, 1)) + [single + i for i in items]
    pieces = []
    while items:
        size = rng.choice((0, 1, 2, len(items)))
        pieces.append(field(index, b"".join(items[:size])) if size else single + items[0])
        items = items[size or 1 :]
    return pieces


def _unknown(rng):
    index = rng.choice((20, 21, 1000, (1 << 29) - 1))
    return rng.choice(
        [
            number(index << 3) + number(rng.getrandbits(64)),
            number(index << 3 | 1) + rng.randbytes(8),
            field(index, rng.randbytes(rng.randint(0, 200))),
            number(index << 3 | 3) + b"\x50\x07" + number(index << 3 | 4),
            number(index << 3 | 5) + rng.randbytes(4),
        ]
    )
