"""gRPC's framing, with no sockets. The other tests meet a real gRPC client."""

import pytest
from h2 import events

from tests.link.messages import Client
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.link.calls import Calls
from torchrl_groupstack.unity.link.failures import MessageTooLargeError


def hear(client, calls):
    heard = client.h2.receive_data(bytes(calls.outgoing))
    calls.outgoing.clear()
    return heard


def test_a_call_that_comes_byte_by_byte():
    calls = Calls(100)
    *early, last = (calls.feed(bytes([byte])) for byte in Client().call(b"rows"))
    assert (set(early), last) == ({None}, b"rows")


def test_a_reply_waits_for_the_clients_window():
    client, calls, reply = Client(), Calls(100), bytes(range(256)) * 1000
    calls.feed(client.call(b""))
    calls.reply(reply)
    heard, turns = [], 0
    while news := hear(client, calls):
        for event in news:
            if isinstance(event, events.DataReceived):
                client.h2.acknowledge_received_data(len(event.data), event.stream_id)
        heard, turns = heard + news, turns + 1
        calls.feed(client.h2.data_to_send())
    data = b"".join(event.data for event in heard if isinstance(event, events.DataReceived))
    trailers = [event.headers for event in heard if isinstance(event, events.TrailersReceived)]
    assert data == b"\0" + len(reply).to_bytes(4, "big") + reply
    assert trailers == [[(b"grpc-status", b"0")]]
    assert turns >= 4


def test_our_window_is_reopened(monkeypatch):
    """The real one is 1 MiB, which a long run uses up many times."""
    monkeypatch.setattr("torchrl_groupstack.unity.link.calls._WINDOW", 100_000)
    client, calls = Client(), Calls(10_000)
    for _ in range(50):
        assert len(calls.feed(client.call(bytes(10_000)))) == 10_000
        calls.reply(b"")
        hear(client, calls)


@pytest.mark.parametrize("size", [(1 << 20) - 5, (1 << 20) - 4, 1_000_000, 3 << 20])
def test_messages_around_and_above_the_window(size):
    client, calls = Client(), Calls(size)
    for stream in (1, 3, 5):
        hear(client, calls)
        calls.feed(client.call(b"", size=size, end=False))
        left = size
        while left:
            hear(client, calls)
            room = client.h2.local_flow_control_window(stream)
            assert 0 < room <= 1 << 20
            part = min(room, left, 100_000)
            left -= part
            client.h2.send_data(stream, bytes(part), end_stream=not left)
            message = calls.feed(client.h2.data_to_send())
        assert len(message) == size
        calls.reply(b"")


def test_a_ping_is_answered_while_a_call_is_open():
    client, calls = Client(), Calls(100)
    calls.feed(client.call(b"rows"))
    client.h2.ping(b"12345678")
    calls.feed(client.h2.data_to_send())
    assert isinstance(hear(client, calls)[-1], events.PingAckReceived)


def test_too_large_a_message_is_refused_from_its_prefix():
    with pytest.raises(
        MessageTooLargeError, match=r"4,294,967,295 bytes .* max_message_bytes=100\."
    ):
        Calls(100).feed(Client().call(b"", size=2**32 - 1, end=False))


@pytest.mark.parametrize(
    ("lie", "problem"),
    [
        ({"size": 5}, "shorter than it says"),
        ({"size": 3, "end": False}, "longer than it says"),
        ({"compressed": 1}, "compressed"),
        ({"path": "/other"}, "other than Exchange"),
    ],
)
def test_bad_calls(lie, problem):
    with pytest.raises(DataError, match=problem):
        Calls(100).feed(Client().call(b"rows", **lie))


def test_other_headers_are_noticed_after_many_equal_ones():
    client, calls = Client(), Calls(100)
    for _ in range(4):
        assert calls.feed(client.call(b"rows")) == b"rows"
        calls.reply(b"")
    with pytest.raises(DataError, match="/Other"):
        calls.feed(client.call(b"rows", path="/Other"))


def test_a_call_out_of_turn():
    client, calls = Client(), Calls(100)
    calls.feed(client.call(b"one"))
    with pytest.raises(DataError, match="before the last one was answered"):
        calls.feed(client.call(b"two"))


@pytest.mark.parametrize(("more", "problem"), [(False, "GOAWAY"), (True, "HTTP/2 failed")])
def test_a_client_that_goes_away_is_lost_and_not_corrupt(more, problem):
    """A lost player may be restarted, and one that sends bad data may not."""
    client, calls = Client(), Calls(100)
    calls.feed(client.call(b"one"))
    client.h2.reset_stream(1)
    cancel = client.h2.data_to_send()
    client.h2.close_connection()
    with pytest.raises(ConnectionError, match=problem):
        calls.feed(client.h2.data_to_send() + cancel * more)


def test_bytes_that_are_not_http2():
    with pytest.raises(DataError, match="not HTTP/2"):
        Calls(100).feed(b"GET / HTTP/1.1")


def test_a_cancelled_call():
    client, calls = Client(), Calls(100)
    calls.feed(client.call(b"one"))
    client.h2.reset_stream(1)
    with pytest.raises(ConnectionError, match="cancelled"):
        calls.feed(client.h2.data_to_send())
