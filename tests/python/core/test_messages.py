"""send and recv of the Python package, with no framework."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import gradbus
from harness import eventually, join_here

pytestmark = pytest.mark.usefixtures("daemon")


def test_messages_match_by_tag_and_name_their_source():
    first, second, third = join_here(3)
    matrix = np.zeros((2, 3))
    named, any_source = first.recv(matrix[:, 0], 1, tag=-5), first.recv(matrix[:, 2])
    sends = [third.send(np.full(2, 3.0), 0), second.send(np.arange(4.0)[1::2], 0, tag=-5)]
    assert (any_source.source(), named.source(), sends[0].source()) == (2, 1, -1)
    assert matrix.tolist() == [[1, 0, 3], [3, 0, 3]]
    for group in (first, second, third):
        group.leave()
    assert named.done()


def test_an_array_lives_as_long_as_its_message_though_nobody_waits():
    first, second = join_here()
    data, out = np.ones(1000), np.zeros(1000)
    alive = weakref.ref(data)
    first.send(data, 1)
    del data
    gc.collect()
    assert alive() is not None
    second.recv(out, 0).wait()
    assert out.all()

    def exchange_and_look():
        first.send(out, 1)
        second.recv(np.zeros(1000), 0).wait()
        return alive() is None

    eventually(exchange_and_look)


def test_bad_arguments_are_refused():
    (group,), data = join_here(1), np.ones(2)
    for call, text in (
        (lambda: group.recv(data, -1), "source is -1; pass a rank, or None"),
        (lambda: group.send(data, 0, tag=2**31), "does not fit in 32 bits"),
        (lambda: group.send([data, data], 0), "a message has 2 arrays"),
        (lambda: group.recv(b"text"), "read-only"),
        (lambda: group.send(None, 0), "None is no array"),
    ):
        with pytest.raises(gradbus.InvalidArgumentError, match=text):
            call()


def test_a_timeout_can_be_changed():
    first, _second = join_here()
    first.set_timeout(0.05)
    with pytest.raises(gradbus.DeadlineExceededError) as raised:
        first.recv(np.ones(1), 1).wait()
    assert raised.value.ranks == (1,)


def test_float8_arrays_are_summed():
    data = [np.array([1.5, 100], ml_dtypes.float8_e4m3fn) for _ in range(2)]
    groups = join_here()
    for fence in [group.all_reduce(own) for group, own in zip(groups, data, strict=True)]:
        fence.wait()
    assert data[0].tolist() == [3, 192]
