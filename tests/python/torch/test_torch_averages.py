"""ReduceOp.AVG of values whose sum overflows their type."""

import pytest
import torch
import torch.distributed as dist

VALUES = {
    torch.float16: 40000,
    torch.bfloat16: 1.5 * 2.0**127,
    torch.float32: 1.5 * 2.0**127,
    torch.float64: 1.5 * 2.0**1023,
    torch.uint8: 200,
    torch.int8: -128,
    torch.int32: 2**31 - 1,
    torch.int64: 2**63 - 1,
}


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_average_of_equal_values_is_that_value(run_ranks, nodes):
    def body(_rank):
        for dtype, value in VALUES.items():
            whole, chunk = torch.full((8,), value, dtype=dtype), torch.zeros(2, dtype=dtype)
            dist.reduce_scatter_tensor(chunk, whole, dist.ReduceOp.AVG)
            dist.all_reduce(whole, dist.ReduceOp.AVG)
            assert whole.tolist() + chunk.tolist() == [value] * 10, dtype

    run_ranks(4, body, nodes=nodes)
