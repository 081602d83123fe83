"""Every collective of the backend beside Gloo's, in the same processes."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import gradbus

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
on_one_node_and_two = pytest.mark.parametrize(
    "nodes", [pytest.param(1, marks=pytest.mark.every_torch), 2]
)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool)
RANKS = 3


def comparer():
    gloo = dist.new_group(backend="gloo")

    def compare(call, *arguments, only_on=None, **options):
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        call(*ours, **options)
        call(*theirs, group=gloo, **options)
        if only_on in (None, dist.get_rank()):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    return compare


def small_numbers(dtype, *shape):
    return torch.randint(4, shape).to(dtype)


def reductions_of(dtype):
    if dtype.is_complex:
        return [ReduceOp.SUM]
    bitwise = [] if dtype.is_floating_point else [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    return [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT, *bitwise]


@on_one_node_and_two
def test_every_reduction_of_every_type(run_ranks, nodes):
    def body(_):
        compare = comparer()
        for dtype in (*FLOATS, *INTEGERS, torch.complex64):
            data = small_numbers(dtype, 6, 5)
            for op in reductions_of(dtype):
                compare(dist.all_reduce, data, op=op)
                compare(dist.all_reduce_coalesced, [data, data[0].clone()], op=op)
                if dtype.is_complex:
                    continue
                compare(dist.reduce, data, op=op, dst=1, only_on=1)
                compare(dist.reduce_scatter_tensor, data.new_zeros(2, 5), data, op=op)
                chunks = [chunk.clone() for chunk in data.chunk(RANKS)]
                compare(dist.reduce_scatter, data.new_zeros(2, 5), chunks, op=op)
        compare(dist.all_reduce, RANKS * small_numbers(torch.float32, 9), op=ReduceOp.AVG)

    run_ranks(RANKS, body, nodes=nodes)


def all_to_all(outputs, inputs, group=None):
    """The oldest supported PyTorch has only the call for a single tensor on Gloo."""
    if group is None:
        dist.all_to_all(outputs, inputs)
        return
    dist.all_to_all_single(received := torch.stack(outputs), torch.stack(inputs), group=group)
    for output, row in zip(outputs, received, strict=True):
        output.copy_(row)


@on_one_node_and_two
def test_every_copy_of_every_type_and_shape(run_ranks, nodes):
    def body(rank):
        compare = comparer()
        cases = [(dtype, (6, 5)) for dtype in (*FLOATS, *INTEGERS, torch.complex64)]
        for dtype, shape in (*cases, *((torch.float32, s) for s in ((), (0, 3), (300_003,)))):
            data = small_numbers(dtype, *shape)
            many = [small_numbers(dtype, *shape) for _ in range(RANKS)]
            compare(dist.all_reduce, data)
            compare(dist.broadcast, data, src=2)
            compare(dist.all_gather, many, data)
            compare(dist.all_gather_coalesced, [[t, t.clone()] for t in many], [data, data + data])
            compare(dist.scatter, data, *[many] * (rank == 2), src=2)
            if not dtype.is_complex:
                compare(dist.gather, data, *[many] * (rank == 1), dst=1)
            compare(all_to_all, many, [t + data for t in many])
            if shape:
                compare(dist.all_gather_into_tensor, torch.cat(many), data)
                compare(dist.all_to_all_single, torch.zeros_like(data), data)

    run_ranks(RANKS, body, nodes=nodes)


@on_one_node_and_two
def test_all_to_all_with_uneven_sizes(run_ranks, nodes):
    def body(rank):
        compare, dice = comparer(), torch.Generator().manual_seed(0)
        for most in (1, 2, 2, 2, 5, 40_000):
            sizes = torch.randint(most, (RANKS, RANKS), generator=dice)
            sent, received = sizes[rank].tolist(), sizes[:, rank].tolist()
            output, data = torch.zeros(sum(received), 3), torch.randn(sum(sent), 3)
            compare(dist.all_to_all_single, output, data, received, sent)
        with pytest.raises(
            gradbus.MismatchError, match="rank 0 sends 1 elements to rank 2, which expects 2"
        ):
            dist.all_to_all(
                [torch.ones(1 + rank // 2) for _ in range(RANKS)], [torch.ones(1)] * RANKS
            )

    run_ranks(RANKS, body, nodes=nodes)


def test_tensors_that_are_not_contiguous_give_what_their_copies_do(run_ranks):
    def body(rank):
        def strided(rows):
            return small_numbers(torch.float32, 4, rows).t()

        def each_rank(root=rank):
            return [[strided(6) for _ in range(RANKS)]] * (rank == root)

        for call, *arguments in (
            (functools.partial(dist.reduce, dst=1), strided(6)),
            (functools.partial(dist.gather, dst=1), strided(6), *each_rank(1)),
            (functools.partial(dist.scatter, src=1), strided(6), *each_rank(1)),
            (dist.all_to_all, *each_rank(), *each_rank()),
            (dist.all_to_all_single, strided(6), strided(6)),
            (dist.all_to_all_single, strided(3 * rank + 3), strided(6), [rank + 1] * 3, [1, 2, 3]),
            (dist.all_gather_into_tensor, strided(18), strided(6)),
            (dist.reduce_scatter_tensor, strided(2), strided(6)),
        ):
            dense = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.Tensor.contiguous, arguments
            )
            call(*arguments)
            call(*dense)
            torch.testing.assert_close(arguments, dense, rtol=0, atol=0)

    run_ranks(RANKS, body)


@pytest.mark.every_torch
def test_sparse_sums(run_ranks):
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        for sparse_dimensions in (1, 2):
            dense = rank * small_numbers(torch.float32, 7, 3) * (torch.rand(7, 1) < 0.5)
            ours, theirs = (dense.to_sparse(sparse_dimensions) for _ in range(2))
            dist.all_reduce(ours)
            dist.all_reduce(theirs, group=gloo)
            torch.testing.assert_close(ours.coalesce(), theirs.coalesce(), rtol=0, atol=0)
        with pytest.raises(gradbus.MismatchError, match="shape of a sparse tensor"):
            dist.all_reduce(torch.ones(1 + rank).to_sparse())

    run_ranks(RANKS, body)


@pytest.mark.every_torch
def test_objects_and_coalescing(run_ranks):
    def body(rank):
        outcomes = []
        for group in (dist.new_group(backend="gloo"), None):
            own = {"rank": "x" * rank}
            everyone, gathered, scattered, told = [None] * RANKS, [None] * RANKS, [None], [own, 1]
            dist.all_gather_object(everyone, own, group)
            dist.gather_object(own, gathered if rank == 1 else None, 1, group)
            dist.scatter_object_list(scattered, everyone[::-1], 2, group)
            dist.broadcast_object_list(told, 2, group)
            sums, wholes = [torch.ones(2) * rank, torch.ones(3)], [torch.zeros(6), torch.zeros(9)]
            with dist._coalescing_manager(group):
                for tensor in sums:
                    dist.all_reduce(tensor, group=group)
            with dist._coalescing_manager(group, async_ops=True) as manager:
                for whole, tensor in zip(wholes, sums, strict=True):
                    dist.all_gather_into_tensor(whole, tensor + rank, group)
            manager.wait()
            outcomes.append((everyone, gathered, scattered, told, [t.tolist() for t in wholes]))
        assert outcomes[0] == outcomes[1]
        # Gloo takes no device here.
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.all_reduce(sums[1])
            dist.broadcast(wholes[0].fill_(rank), 2)
        assert (sums[1][0], wholes[0][0]) == (9, 2)

    run_ranks(RANKS, body)


@pytest.mark.every_torch
def test_each_rank_multiplies_by_its_own_factor_before_the_sum(run_ranks):
    def body(rank):
        for factor in (0.5 + rank, torch.tensor([0.5 + rank])):
            op = dist._make_nccl_premul_sum(factor)
            whole, chunk = torch.arange(6.0), torch.zeros(2)
            dist.reduce_scatter_tensor(chunk, whole, op)
            assert chunk.tolist() == [9 * rank, 9 * rank + 4.5]
            dist.reduce(whole, 1, op)
            assert whole[2] == (9 if rank == 1 else 2)
            # The second must multiply what the first has written.
            data = torch.ones(2, 3).t()
            works = [dist.all_reduce(data, each, async_op=True) for each in (ReduceOp.SUM, op)]
            works[1].wait()
            assert data.tolist() == [[13.5] * 2] * 3
        large = torch.full((4,), 60_000, dtype=torch.float16)
        dist.all_reduce(large, dist._make_nccl_premul_sum(0.25))
        assert large.tolist() == [44_992] * 4

    run_ranks(RANKS, body)


@on_one_node_and_two
def test_float8_is_summed_in_float32_and_rounded_once(run_ranks, nodes):
    def body(rank):
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            every = torch.randn(RANKS, 300, generator=torch.Generator().manual_seed(0)).to(dtype)
            total, own = every.float().sum(0).to(dtype).float(), every[rank].clone()
            chunk = own.new_empty(100)
            dist.reduce_scatter_tensor(chunk, own)
            dist.all_reduce(own)
            assert torch.equal(own.float(), total)
            assert torch.equal(chunk.float(), total.chunk(RANKS)[rank])

    run_ranks(RANKS, body, nodes=nodes)


@pytest.mark.every_torch
def test_tensors_may_share_memory_as_on_gloo(run_ranks):
    def one_output_for_all(data, group):
        dist.all_gather([data[0]] * RANKS, data[1], group)

    def input_in_the_first_place(data, group):
        dist.all_gather(list(data), data[0], group)

    def input_in_the_first_chunk(data, group):
        dist.all_gather_into_tensor(data.view(-1), data[0], group)

    def output_in_the_first_chunk(data, group):
        dist.reduce_scatter_tensor(data[0], data.view(-1), group=group)

    def one_input_for_all(data, group):
        dist.reduce_scatter(data[0], [data[0]] * RANKS, group=group)

    def listed_twice(data, group):
        dist.all_reduce_coalesced([data, data[1], data], group=group)

    def root_keeps_another_part(data, group):
        dist.scatter(data[0], [data[0]] * RANKS if dist.get_rank() == 1 else None, 1, group)

    def body(rank):
        gloo = dist.new_group(backend="gloo")
        for call in (
            one_output_for_all,
            input_in_the_first_place,
            input_in_the_first_chunk,
            output_in_the_first_chunk,
            one_input_for_all,
            listed_twice,
            root_keeps_another_part,
        ):
            ours = torch.randint(99, (RANKS, 5)).float()
            theirs = ours.clone()
            call(ours, None)
            call(theirs, gloo)
            assert torch.equal(ours, theirs), call
        for sizes in (None, [1] * RANKS):
            data = torch.arange(3.0) + 10 * rank
            dist.all_to_all_single(data, data, sizes, sizes)
            assert data.tolist() == [rank, 10 + rank, 20 + rank]

    run_ranks(RANKS, body)


def test_a_call_that_mixes_types_is_refused_and_writes_nothing(run_ranks):
    def body(_):
        group = dist.group.WORLD
        for given, other in (
            (torch.float32, torch.bfloat16),  # The library could cast these,
            (torch.uint8, torch.bool),  # and these travel as the same type.
            (torch.complex64, torch.float32),
        ):
            source, target = torch.full((2,), 2, dtype=given), torch.zeros(2, dtype=other)
            for call in (
                lambda out, own: group.all_gather_single(out, own[:1]),
                lambda out, own: group.reduce_scatter_single(out[:1], own),
                lambda out, own: group.allgather(list(out.chunk(2)), own[:1]),
                lambda out, own: group.reduce_scatter(out[:1], list(own.chunk(2))),
                lambda out, own: group.gather(list(out.chunk(2)), own[:1], group.rank()),
                lambda out, own: group.scatter(out[:1], list(own.chunk(2)), group.rank()),
                lambda out, own: group.alltoall_base(out, own, [], []),
                lambda out, own: group.alltoall_base(out, own, [1, 1], [1, 1]),
            ):
                with pytest.raises(gradbus.InvalidArgumentError, match="tensors to one type"):
                    call(target, source)
            dist.barrier()
            assert not target.any()

    run_ranks(2, body)
