"""Tensors without memory of their own, in every call of the backend."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import gradbus

pytestmark = [pytest.mark.every_torch, pytest.mark.filterwarnings("ignore::FutureWarning")]


class Wrapper(torch.Tensor):
    """Says nothing about what it holds, except by unwrapping itself in operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def every_call(rank):
    """Each takes a tensor of shape (4, 2, 3)."""
    return [
        lambda x: dist.all_reduce(x),
        lambda x: dist.all_reduce(x[1, :, 1], async_op=True).get_future().wait(),
        lambda x: dist.all_reduce_coalesced([x[1], x[3]]),
        lambda x: dist.reduce(x[2], 1),
        lambda x: dist.broadcast(x[-1], 1),
        lambda x: dist.all_gather([x[0], x[1]], x[3]),
        lambda x: dist.all_gather_coalesced([[x[0]], [x[1]]], [x[3]]),
        lambda x: dist.all_gather_into_tensor(x[1], x[3, :1]),
        lambda x: dist.reduce_scatter(x[3], [x[0], x[1]]),
        lambda x: dist.reduce_scatter_tensor(x[3, :1], x[1]),
        lambda x: dist.gather(x[3], [x[0], x[1]] if rank else None, 1),
        lambda x: dist.scatter(x[3], [x[0], x[1]] if rank else None, 1),
        lambda x: dist.all_to_all([x[0], x[1]], [x[2], x[3]]),
        lambda x: dist.all_to_all_single(x[1], x[2]),
        lambda x: dist.all_to_all_single(x[1], x[2], [1, 1], [1, 1]),
        lambda x: (dist.recv if rank else dist.send)(x[1], 1 - rank),
        lambda x: dist.recv(x[1]) if rank else dist.isend(x[2], 1).wait(),
    ]


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, Wrapper])
def test_every_call_does_to_a_wrapper_what_it_does_to_its_tensor(run_ranks, wrap):
    def body(rank):
        for number, call in enumerate(every_call(rank)):
            inner = torch.randn(4, 2, 3)
            before, plain = inner.clone(), inner.clone()
            call(wrap(inner))
            call(plain)
            assert torch.equal(inner, plain), number
            assert number or not torch.equal(inner, before)

    run_ranks(2, body)


def test_a_functional_collective_finishes_before_its_result_is_used(run_ranks):
    def body(_):
        side = dist.new_group()
        total = all_reduce(torch.ones(2, 500_000), "sum", side)
        dist.all_reduce(total[1])
        dist.group.WORLD.group.all_reduce(
            all_reduce(total[1], "sum", side)[5:], total[0, 5:]
        ).wait()
        return total[:, -1].tolist()

    assert run_ranks(2, body) == [[16, 4]] * 2


def test_a_wrapper_of_several_tensors_has_each_reduced(run_ranks):
    def body(_):
        pair = TwoTensor(torch.ones(2), torch.full((2,), 5.0))
        dist.all_reduce(pair, async_op=True).get_future().wait()
        return pair.a.tolist(), pair.b.tolist()

    assert run_ranks(2, body) == [([2, 2], [10, 10])] * 2


def test_what_has_no_clear_meaning_or_no_memory_is_refused(run_ranks):
    def body(_):
        sharded = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        for call in (dist.all_reduce, dist.group.WORLD.group.all_reduce):
            with pytest.raises(gradbus.UnsupportedError, match=r"DTensor .* its to_local\(\)"):
                call(sharded)
        with pytest.raises(gradbus.UnsupportedError, match="Wrapper has no memory"):
            dist.group.WORLD.group.all_reduce(Wrapper(torch.ones(4))[2:])
        freed = torch.ones(4)[2:]
        freed.untyped_storage().resize_(0)
        with pytest.raises(gradbus.UnsupportedError, match="Tensor has no memory"):
            dist.all_reduce(freed)
        dist.barrier()

    run_ranks(2, body)
