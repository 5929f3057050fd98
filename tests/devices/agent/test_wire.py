import io
from dataclasses import dataclass

import pytest

from devices.agent import messages, protocol, wire

PREFIX = "reply-prefix"


@dataclass(frozen=True)
class PayloadBatch(wire.Message):
    header: bytes
    chunks: tuple
    trailer: bytes


def test_nested_request_survives_round_trip():
    input_spec = messages.InputSpec('x\n"é', "float32", (1, 3), None, -0.5, 1e-9, None)
    model_spec = messages.ModelSpec("m.onnx", ("m.onnx",), (input_spec,), 2, (), "f32", '{"$type": "Heartbeat"}')
    request = protocol.CallWorker(7, protocol.LoadModel(model_spec, 2), 30.0)
    assert wire.read_request(io.BytesIO(wire.encode_request(request))) == request


def test_bytes_payloads_survive_round_trip_in_order():
    chunks = (protocol.UploadChunk(bytes(range(256)), False), protocol.UploadChunk(b"", True))
    requests = [PayloadBatch(b"\n{}\r\n", chunks, b"trailer"), protocol.Heartbeat(), *chunks, protocol.EndUpload()]
    stream = io.BytesIO(b"".join(map(wire.encode_request, requests)))
    assert [wire.read_request(stream) for _ in requests] == requests
    assert stream.read() == b""


def test_request_truncated_at_any_offset_raises_eof_error():
    encoded = wire.encode_request(protocol.UploadChunk(b"first\nsecond\n", False))
    for size in range(len(encoded)):
        with pytest.raises(EOFError):
            wire.read_request(io.BytesIO(encoded[:size]))


def test_nested_reply_survives_round_trip_after_unterminated_output():
    reading = messages.SensorReading(1400, None, 52.1)
    results = (messages.SliceResult((0.1, 1 / 3), 0, 0.5), messages.Failure("hung\n", "hang"))
    turns = tuple(messages.TurnResult(result, reading, reading, None, False) for result in results)
    reply, stream = messages.RoundResult(turns, 1.0, None), io.BytesIO()
    stream.write(b"login banner without a newline")
    wire.write_reply(stream, PREFIX, reply)
    (line,) = (line for line in io.BytesIO(stream.getvalue()) if wire.is_reply(line, PREFIX))
    assert wire.decode_reply(line, PREFIX) == reply
    assert not wire.is_reply(line[:-1], PREFIX)


def test_reply_with_bytes_is_refused():
    with pytest.raises(TypeError, match="type bytes"):
        wire.write_reply(io.BytesIO(), PREFIX, protocol.UploadChunk(b"data", False))
