"""The Python package, with no framework."""

import array
import gc
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradbus
from harness import Daemon, die, eventually, run, run_group, status

pytestmark = pytest.mark.usefixtures("daemon")

FLOATS = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


@pytest.fixture
def alone(daemon):
    client = gradbus.connect()
    with client.join(client.ticket(), 0, 1) as group:
        yield group


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


class OnlyOldDLPack(OnlyDLPack):
    def __init__(self, data):
        super().__init__(data)
        self.__dlpack__ = lambda stream=None: data.__dlpack__()


def test_gradients_are_accumulated_and_reduced_within_shard_groups(daemon):
    def body(group):
        gradient = np.full((3, 2), group.rank + 1, "float16")
        rows = len(gradient[group.chunk(3, shard_size=2)])
        held, own, whole = np.zeros((rows, 2), "f"), np.empty((rows, 2), "f"), np.empty((3, 2), "d")
        options = {"shard_size": 2, "level": 2, "accumulators": held, "reduce_dtype": "float32"}
        for spoiled, text in (
            ({"shard_size": 3}, "shard_size is 3; it must divide the world size, 4"),
            ({"level": 0}, "level is 0"),
            ({"level": 1}, "accumulator 0 has . elements, but must have 6"),
            ({"reduce_dtype": None}, "accumulator 0 must be a writable, contiguous float16"),
            ({"accumulators": None}, "would be lost"),
        ):
            with pytest.raises(gradbus.InvalidArgumentError, match=text):
                group.reduce_gradients(gradient, None, **{**options, **spoiled})
        group.reduce_gradients(gradient, None, **options)
        result = group.reduce_gradients(gradient, own, scale=0.5, **options).result()
        group.all_gather(own, whole, shard_size=2).wait()
        return held[0, 0], whole.tolist(), result.sum_of_squares

    assert run_group(4, body) == [(held, [[10, 10]] * 3, 600) for held in (6, 6, 14, 14)]


def test_sums_equal_numpys_to_the_bit():
    def body(group):
        random = np.random.default_rng(1)
        for source in FLOATS[:3]:
            for target in FLOATS:
                inputs = (100 * random.standard_normal((3, 70_001))).astype(source)
                out = np.empty(70_001, target)
                result = group.all_reduce(inputs[group.rank], out, scale=0.1).result()
                wide = inputs.astype(np.float32)
                expected = ((wide[0] + wide[1] + wide[2]) * np.float32(0.1)).astype(target)
                assert out.tobytes() == expected.tobytes()
                squares = np.square(expected.astype(np.float64)).sum()
                assert result == (pytest.approx(squares, rel=1e-12), 0, ())
        for dtype in INTEGERS:
            inputs = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 999), dtype)
            for op in ("sum", "min", "max"):
                out = np.empty(999, dtype)
                group.all_reduce(inputs[group.rank], out, op=op).wait()
                assert_array_equal(out, getattr(inputs, op)(axis=0).astype(dtype))

    run_group(3, body)


def test_rounds_inputs_to_the_reduce_dtype(alone):
    data = np.array([257], np.float32)
    alone.all_reduce(data, reduce_dtype="bfloat16").wait()
    assert data[0] == 256


def test_scatters_and_gathers_uneven_rows():
    def body(group):
        whole = np.arange(10.0).reshape(5, 2)
        own = np.empty_like(whole[group.chunk(5)])
        group.reduce_scatter(whole, own, op="average")
        gathered = np.zeros((5, 2), np.float16)
        group.all_gather(own, gathered).wait()
        assert_array_equal(gathered, whole)
        return own.tolist()

    assert run_group(4, body) == [[[0, 1], [2, 3]], [[4, 5], [6, 7]], [[8, 9]], []]


def test_a_ranks_rows_are_those_of_torch_chunk():
    def body(group):
        return [(own.start, own.stop) for own in map(group.chunk, (0, 1, 4, 7))] + [
            group.chunk(5, shard_size=1)
        ]

    assert run_group(3, body) == [
        [(0, 0), (0, 1), (0, 2), (0, 3), slice(0, 5)],
        [(0, 0), (1, 1), (2, 4), (3, 6), slice(0, 5)],
        [(0, 0), (1, 1), (4, 4), (6, 7), slice(0, 5)],
    ]


def test_sends_whole_arrays_to_their_owners():
    def body(group):
        wholes = [np.full(size, group.rank + 1) for size in (1, 4)]
        mine = np.zeros_like(wholes[1 - group.rank])
        out = [None, mine] if group.rank == 0 else [mine, None]
        group.reduce_scatter(wholes, out, owners=[1, 0]).wait()
        return mine.tolist()

    assert run_group(2, body) == [[3, 3, 3, 3], [3]]


def test_takes_any_kind_of_array():
    def body(group):
        numbers = np.full((3, 4), group.rank + 1, np.int32)
        plain = array.array("i", [group.rank + 1])
        group.all_reduce([OnlyDLPack(numbers[0]), OnlyOldDLPack(numbers[1:, ::2]), plain]).wait()
        text = bytearray(5)
        group.broadcast(b"hello" if group.rank else b"other", text, root=1).wait()
        scalar = np.array(2.5)
        group.all_reduce([scalar, np.empty((0, 3))]).wait()
        other = group.rank + 1
        assert numbers.tolist() == [[3, 3, 3, 3], [3, other, 3, other], [3, other, 3, other]]
        assert (plain[0], text, scalar) == (3, b"hello", 5)

    run_group(2, body)


def test_arrays_that_are_not_contiguous_keep_their_order_of_operations():
    def body(group):
        data = np.arange(12.0).reshape(3, 4)
        group.all_reduce(data)
        group.all_reduce(data.T[::-1])
        group.all_reduce(data[:, 1])
        group.all_reduce(data).wait()
        assert_array_equal(data, np.arange(12.0).reshape(3, 4) * [8, 16, 8, 8])

    run_group(2, body)


def test_names_the_ranks_that_hand_in_non_finite_values():
    def body(group):
        data = np.ones(100, np.float32)
        data[group.rank] = (1, np.nan, 1, np.inf)[group.rank]
        result = group.all_reduce(data).result()
        assert_array_equal(data[:5], [4, np.nan, 4, np.inf, 4])
        return result[1:]

    assert run_group(4, body) == [(2, (1, 3))] * 4


def test_reduces_more_than_two_to_the_31_elements(daemon):
    count = 2**31 + 12_345
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if available < 3 * count:
        pytest.skip("needs 7 GB of memory")

    def body(group):
        data = gradbus.connect().empty(count, "uint8") if group.rank else np.empty(count, np.uint8)
        data[:] = 1
        data[-1] = 10
        assert group.all_reduce(data).result().sum_of_squares == 4 * (count - 1) + 400
        assert (data[:-1].min(), data[:-1].max(), data[-1]) == (2, 2, 20)

    run_group(2, body)


def test_stages_only_ordinary_memory_and_frees_its_own(alone, daemon):
    def staged():
        return status()["jobs"][0]["groups"][0]["ranks"][0]["staged_bytes"]

    def mapped():
        return Path(f"/proc/{daemon.process.pid}/maps").read_text().count("gradbus-buffer")

    row = gradbus.connect().empty((4, 250))[1]
    gc.collect()
    alone.all_reduce(row).wait()
    assert (staged(), mapped()) == (0, 1)
    alone.all_reduce(row.copy()).wait()
    assert staged() == 2000
    del row
    eventually(lambda: mapped() == 0)


def test_keeps_arrays_alive_that_the_caller_drops():
    ticket = gradbus.connect().ticket()
    late = []
    joining = threading.Thread(target=lambda: late.append(gradbus.connect().join(ticket, 1, 2)))
    joining.start()
    early = gradbus.connect().join(ticket, 0, 2)
    joining.join()
    # Large enough to be unmapped when it is freed.
    fence = early.all_reduce(np.ones(10_000_000, np.float32))
    assert not fence.done()
    assert select.select([fence], [], [], 0)[0] == []
    with pytest.raises(TimeoutError):
        fence.wait(0.01)
    data = np.ones(10_000_000, np.float32)
    late[0].all_reduce(data).wait()
    assert select.select([fence], [], [], 60)[0] == [fence]
    assert fence.done()
    assert (data == 2).all()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda g, x: g.all_reduce(x, op="mean"), "op is 'mean'; use one of sum, average"),
        (lambda g, x: g.all_reduce([1.0]), "a float is no array"),
        (lambda g, x: g.all_reduce(x, x[:3].copy()), "output 0 has 3 elements, but must have 4"),
        (lambda g, x: g.all_reduce([x, x.astype("f4")]), "mixes float64 and float32"),
        (lambda g, x: g.all_reduce([x], []), "pass an output for each input"),
        (lambda g, x: g.all_reduce(b"text"), "read-only"),
        (lambda g, x: g.all_reduce(OnlyDLPack(np.broadcast_to(x, (1, 4)))), "read-only"),
        (lambda g, x: g.all_reduce(x.astype(">f4")), "byte order"),
        (lambda g, x: g.all_reduce(OnlyDLPack(x.astype(complex))), "no type 'complex128'"),
        (lambda g, x: g.all_reduce(x[:3], x[1:]), "overlap by 16 bytes"),
        (lambda g, x: g.broadcast(x, root=2**32), "does not fit in 32 bits"),
        (lambda g, x: g.barrier(timeout=0), "pass a positive number"),
        (lambda g, x: g.abort("a\0b"), "NUL"),
        (lambda g, x: gradbus.connect().empty((2, -1)), "no size may be negative"),
    ],
)
def test_refuses_bad_arguments_and_carries_on(alone, call, text):
    with pytest.raises(gradbus.InvalidArgumentError, match=text):
        call(alone, np.ones(4))
    assert alone.all_reduce(np.ones(4)).result().sum_of_squares == 4


def test_errors_are_typed_and_carry_their_ranks():
    def body(group):
        if group.rank == 1:
            die()
        with pytest.raises(gradbus.RankLostError, match=r"rank 1 \(pid \d+\) died") as caught:
            group.barrier().wait()
        return pickle.loads(pickle.dumps(caught.value)).ranks

    assert run_group(3, body) == [(1,), None, (1,)]


def test_a_group_that_was_left_says_so(alone):
    alone.leave()
    with pytest.raises(gradbus.InvalidArgumentError, match="has left group 'world'"):
        alone.barrier()


def test_a_fork_cannot_use_or_harm_its_parents_group():
    def body(group):
        if (child := os.fork()) == 0:
            try:
                group.barrier()
            except gradbus.InvalidArgumentError as error:
                group.leave()
                os._exit(0 if "forked" in str(error) and gradbus.connect().connected else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        group.barrier().wait()

    run_group(2, body)


def test_connects_again_after_the_daemon_restarts(daemon):
    old = gradbus.connect()
    data = old.empty(3)
    data[:] = 2
    daemon.process.kill()
    daemon.stop()
    assert not old.connected
    successor = Daemon()
    client = gradbus.connect()
    with client.join(client.ticket(), 0, 1) as group:
        assert group.all_reduce(data).result().sum_of_squares == 12
    successor.stop()


@pytest.mark.parametrize("waits_in", ["join", "barrier"])
def test_ctrl_c_ends_a_wait(waits_in):
    ticket = gradbus.connect().ticket()
    script = f"""
import gradbus, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
gradbus.connect().join({ticket!r}, 0, 2).barrier().wait()
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as trainer:
        eventually(lambda: status()["jobs"])
        if waits_in == "barrier":
            group = gradbus.connect().join(ticket, 1, 2)
            eventually(lambda: status()["jobs"][0]["groups"][0]["ranks"][group.rank - 1]["waiting"])
        trainer.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in trainer.communicate()[1]


def test_a_signal_handler_may_leave_during_a_wait():
    def body(group):
        if group.rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: group.leave(wait=False))
            with pytest.raises(gradbus.InvalidArgumentError, match="has left"):
                group.barrier().wait()
            return

        def peer():
            return status()["jobs"][0]["groups"][0]["ranks"][0]

        eventually(lambda: peer()["waiting"])
        os.kill(peer()["pid"], signal.SIGTERM)
        eventually(lambda: peer()["rank"] == 1)

    run_group(2, body)


def test_a_trainer_that_raises_mid_operation_exits_and_is_named():
    ticket = gradbus.connect().ticket()
    script = f"""
import gradbus
group = gradbus.connect().join({ticket!r}, 1, 2)
group.all_reduce(bytearray(50_000_000))
raise KeyError
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as trainer:
        group = gradbus.connect().join(ticket, 0, 2)
        assert trainer.wait() == 1
    with pytest.raises(gradbus.RankLostError, match=r"rank 1 .* left the group"):
        group.barrier().wait()


def test_a_rank_pays_for_its_channel_as_it_uses_it_and_before_the_daemon_writes():
    def resident_kib():
        mappings = Path("/proc/self/smaps").read_text().split("gradbus-channel")[1:]
        return sum(int(mapping.split("Rss:")[1].split()[0]) for mapping in mappings)

    gc.collect()
    ticket, before = gradbus.connect().ticket(), resident_kib()
    with ThreadPoolExecutor() as pool:
        groups = list(pool.map(lambda rank: gradbus.connect().join(ticket, rank, 2), range(2)))
    assert resident_kib() - before < 256
    # Rank 1 copies nothing in, and the daemon writes nothing without rank 0. Without the cast, the
    # ranks would run it in their exchange and leave the channel's slots alone.
    groups[1].broadcast(np.zeros(2**18, "float32"), np.zeros(2**18, "float16"))
    assert resident_kib() - before >= 1024
    for group in groups:
        group.leave(wait=False)


def test_imports_no_framework():
    script = "import gradbus, sys; print({'numpy', 'torch', 'jax'} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"
