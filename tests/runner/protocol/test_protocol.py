"""The order of failures, the retry policy, and the signed channel."""

import queue
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparktf._comm._connection import Key
from sparktf.runner._protocol import _messages
from sparktf.runner._protocol._coordinator import Channel, Coordinator
from sparktf.runner._protocol._messages import Bar, Decision, Failure, FailureKind, OutputOf, decide


@given(
    st.permutations(
        [
            Failure(FailureKind.PEER, 0, "", time=0),
            Failure(FailureKind.LOST, 1, "", time=1),
            Failure(FailureKind.USER, 2, "", time=2),
            Failure(FailureKind.USER, 3, "", time=3),
            None,
        ]
    )
)
def test_the_cause_comes_before_what_it_sets_off(failures):
    assert _messages.first_cause(failures).rank == 2


@given(st.sampled_from(FailureKind), st.integers(0, 3), st.integers(0, 3), st.booleans())
def test_only_a_loss_is_tried_again_and_only_so_often(kind, restarts, most, may_shrink):
    want = Decision.GIVE_UP
    if kind.value in ("killed", "stall", "lost", "peer", "storage") and restarts < most:
        want = Decision.RESTART
    elif kind.value == "slots" and may_shrink:
        want = Decision.SHRINK
    elif kind.value == "evaluator":
        want = Decision.FINISH
    assert decide(Failure(kind, 0, ""), restarts, most, may_shrink) == want
    assert decide(None, restarts, most, may_shrink) == Decision.FINISH


def test_the_coordinator_hears_only_those_who_know_the_secret():
    def serve(first, channel):
        heard.put(first)
        channel.listen(heard.put)

    heard = queue.Queue()
    coordinator = Coordinator("127.0.0.1", Key(b"secret"), {OutputOf: serve})
    address = coordinator.address
    with pytest.raises(ConnectionError):
        Channel.connect(replace(address, key=Key(b"wrong")), 5)
    with socket.create_connection((address.host, address.port)) as stranger:
        stranger.sendall(b"\xff" * 200)
    friend, messages = Channel.connect(address, 5), [OutputOf(1, "host"), Bar("é")]
    for message in messages:
        friend.send(message)
    assert [heard.get(timeout=5) for _ in messages] == messages and heard.empty()
    friend.close()
    coordinator.close()
