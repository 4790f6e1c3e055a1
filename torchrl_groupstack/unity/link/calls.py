"""Unity's one gRPC method, on one HTTP/2 connection. It takes bytes and gives bytes: no sockets.

h2 does HTTP/2. What gRPC adds is a five-byte prefix to each message, and a status in the trailers.
"""

import struct
from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.unity.link.failures import MessageTooLargeError
from torchrl_groupstack.unity.link.wire import corrupt

with needs_extra("link"):
    from h2 import events
    from h2.config import H2Configuration
    from h2.connection import H2Connection
    from h2.exceptions import H2Error
    from h2.settings import SettingCodes, Settings
    from hpack import Decoder

_METHOD = (b":path", b"/communicator_objects.UnityToExternalProto/Exchange")
_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_TRAILERS = ((b"grpc-status", b"0"),)
_PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.

# Unity's gRPC 1.10 ignores a short write, and stalls: it must never have much more in flight.
_WINDOW = 1 << 20
_SETTINGS = {
    SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW,
    SettingCodes.MAX_FRAME_SIZE: 1 << 18,
    SettingCodes.MAX_CONCURRENT_STREAMS: 8,
}
# The headers that we send are constants, and of those that come we read only the path.
_CONFIG = H2Configuration(
    client_side=False,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class _RepeatedHeaders(Decoder):
    """Each call has the same headers, and decoding them anew is a sixth of HTTP/2's cost."""

    _block: bytes | None = None

    def decode(self, data: bytes, raw: bool = False) -> Any:
        if data != self._block:
            self._headers = super().decode(data, raw)
            # Only a block of references to the table is sure to leave the table as it is.
            self._block = bytes(data) if min(data, default=0) >= 0x80 else None
        return self._headers


class Calls:
    """The calls of one client, which come one at a time. `outgoing` holds what to send it."""

    def __init__(self, max_message_bytes: int) -> None:
        self.has_called = False
        self.awaits_reply = False
        self.outgoing = bytearray()
        self._limit = max_message_bytes
        self._stream: int | None = None
        self._request = bytearray()
        self._reply = memoryview(b"")
        self._h2 = H2Connection(_CONFIG)
        self._h2.decoder = _RepeatedHeaders(self._h2.decoder.max_header_list_size)
        self._h2.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self._h2.max_inbound_frame_size = self._h2.local_settings.max_frame_size
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_WINDOW - self._h2.inbound_flow_control_window)
        self._flush()

    def feed(self, data: bytes | memoryview) -> memoryview | None:
        """Take bytes from the socket, and give the message that they complete, if any."""
        message = None
        try:
            for event in self._h2.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    self._begin(event)
                elif isinstance(event, events.DataReceived):
                    self._add(event)
                elif isinstance(event, events.StreamEnded):
                    message = self._end()
                elif isinstance(event, events.StreamReset) and event.stream_id == self._stream:
                    raise ConnectionResetError(f"the call was cancelled with {event.error_code!r}")
                elif isinstance(event, events.ConnectionTerminated):
                    raise ConnectionResetError(f"it sent GOAWAY with {event.error_code!r}")
            self._flush()
        except H2Error as error:
            if self.has_called:  # No message is at fault: h2 refuses any frame after a GOAWAY, say.
                raise ConnectionResetError(f"HTTP/2 failed: {error}") from error
            raise corrupt(f"it is not HTTP/2 ({error})") from error
        return message

    def reply(self, message: bytes) -> None:
        """Answer the open call."""
        assert self._stream is not None
        self.awaits_reply = False
        self._reply = memoryview(_PREFIX.pack(0, len(message)) + message)
        try:
            self._h2.send_headers(self._stream, _HEADERS)
            self._flush()
        except H2Error as error:
            raise ConnectionResetError(f"HTTP/2 failed: {error}") from error

    def _begin(self, event: events.RequestReceived) -> None:
        if _METHOD not in event.headers:
            path = dict(event.headers).get(_METHOD[0], b"")
            raise corrupt(f"it calls a method other than Exchange of API 1.x, {path!r:.99}")
        if self._stream is not None:
            raise corrupt("it came before the last one was answered")
        self._stream, self.has_called = event.stream_id, True

    def _add(self, event: events.DataReceived) -> None:
        self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        self._request += event.data
        if len(self._request) < _PREFIX.size:
            return
        compressed, size = _PREFIX.unpack_from(self._request)
        if size > self._limit:
            raise MessageTooLargeError(
                f"The player's message of {size:,} bytes is larger than max_message_bytes="
                f"{self._limit:,}. Raise max_message_bytes, or have cameras send PNGs."
            )
        if compressed or len(self._request) > _PREFIX.size + size:
            raise corrupt("it is compressed, or longer than it says")

    def _end(self) -> memoryview:
        request, self._request = self._request, bytearray()
        if len(request) < _PREFIX.size + int.from_bytes(request[1 : _PREFIX.size], "big"):
            raise corrupt("it is shorter than it says")
        self.awaits_reply = True
        return memoryview(request)[_PREFIX.size :]

    def _flush(self) -> None:
        """Send as much of the reply as the client has room for. It says when it has more."""
        h2 = self._h2
        while self._reply and self._stream is not None:
            room = min(h2.local_flow_control_window(self._stream), h2.max_outbound_frame_size)
            if room <= 0:
                break
            h2.send_data(self._stream, bytes(self._reply[:room]))
            self._reply = self._reply[room:]
            if not self._reply:
                h2.send_headers(self._stream, _TRAILERS, end_stream=True)
                self._stream = None
        self.outgoing += h2.data_to_send()
