"""Splitting a stream of bytes into frames."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teletensor.common.direct.frames import FrameSplitter, frame
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.errors import ResourceExhaustedError


@given(st.lists(st.binary(max_size=300)), st.randoms())
def test_frames_survive_any_division_of_their_bytes(payloads, random):
    data, splitter, received = b"".join(map(frame, payloads)), FrameSplitter(), []
    while data:
        count = random.choice([1, 2, 3, 5, 400])
        received += splitter.feed(data[:count])
        data = data[count:]
    assert received == payloads


def test_a_length_takes_no_memory_and_is_refused_past_the_limit():
    splitter = FrameSplitter()
    assert list(splitter.feed(struct.pack("<I", MAX_MESSAGE_BYTES) + b"abc")) == []
    assert len(splitter._buffer) == 7
    frames = FrameSplitter().feed(frame(b"before") + struct.pack("<I", MAX_MESSAGE_BYTES + 1))
    assert next(frames) == b"before"
    with pytest.raises(ResourceExhaustedError, match="67,108,864"):
        next(frames)
