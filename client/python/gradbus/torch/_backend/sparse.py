"""Sums sparse tensors, as DDP needs for sparse embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradbus._errors import MismatchError


def sum_in_place(
    tensor: Tensor, ranks: int, all_gather: Callable[[list[Tensor], Tensor], None]
) -> None:
    """Gathers every rank's entries and adds them in rank order. It waits for the other ranks."""
    own = tensor.coalesce()
    headers = torch.empty(ranks, 2, dtype=torch.int64, device="cpu")
    header = torch.tensor([own._nnz(), hash((own.sparse_dim(), *own.shape))], device="cpu")
    all_gather(list(headers), header)
    counts, shapes = headers.t().tolist()
    for rank, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise MismatchError(
                f"ranks 0 and {rank} disagree on the shape of a sparse tensor, which is "
                f"{tuple(own.shape)} here; pass the same on every rank",
                (0, rank),
            )

    def gathered(part: Tensor) -> Tensor:
        whole = part.new_empty(sum(counts), *part.shape[1:])
        all_gather(list(whole.split_with_sizes(counts)), part)
        return whole

    indices, values = gathered(own.indices().t()).t(), gathered(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
