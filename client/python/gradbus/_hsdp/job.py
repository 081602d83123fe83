"""The groups of a sharded job, and the operations that it runs on them."""

import itertools
import json
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gradbus._client import connect
from gradbus._errors import MismatchError
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._hsdp.layout import Layout, batches
from gradbus._hsdp.options import Options

_CACHE_LINE = 64
_ARGUMENTS = {
    "threshold_bytes": "threshold (in bytes)",
    "level": "optimizer_level",
    "accumulates": "enable_grad_accumulation",
    "scale": "grad_scale",
    "bucket_bytes": "comm_fusion and bucket_size (in bytes)",
}
_jobs: "weakref.WeakValueDictionary[tuple[str, str | None], Job]" = weakref.WeakValueDictionary()


def allocate_buffers(sizes: Sequence[int], *, pooled: bool = False) -> list[memoryview]:
    """Returns gradbus buffers of these sizes in bytes, all in one allocation.

    They are zeroed, unless they come from the pool of what is allocated in every step.
    """
    starts = [0, *itertools.accumulate(-(-size // _CACHE_LINE) * _CACHE_LINE for size in sizes)]
    memory = connect()._allocate(starts[-1], pooled=pooled)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _difference(first: dict[str, str], other: dict[str, str]) -> tuple[str, str, str] | None:
    for subject in {**first, **other}:
        if first.get(subject) != other.get(subject):
            return subject, first.get(subject, "none"), other.get(subject, "none")
    for number, (ours, theirs) in enumerate(zip(first, other, strict=True)):
        if ours != theirs:
            return f"what comes in place {number}", ours, theirs
    return None


class Job:
    """The two groups of a sharded job. Gathers have their own, and never queue behind gradients."""

    gradients: Group
    parameters: Group

    def __init__(
        self,
        framework: str,
        ticket: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
    ) -> None:
        # An earlier job must leave first. Numbering the names would fail: a replaced rank restarts
        # at 0.
        if earlier := _jobs.get((framework, ticket)):
            earlier.gradients.leave()
            earlier.parameters.leave()
        self.gradients, self.parameters = (
            connect().join(ticket, rank, world_size, name=f"{framework} {role}", timeout=timeout)
            for role in ("gradients", "parameters")
        )
        self.gradients._handle.reported_with.append(self.parameters._handle)
        self.parameters._handle.reported_with.append(self.gradients._handle)
        _jobs[framework, ticket] = self
        self.world_size = self.gradients.world_size
        self.reductions = 0

    def end_with(self, world: Group) -> None:
        """Has leaving `world` wait for this job's operations, and report a failure only once."""
        for group in (self.gradients, self.parameters):
            group._handle.reported_with.append(world._handle)
            world._handle.reported_with.append(group._handle)
        world._handle.flush_callbacks.add(self._flush)

    def check_ranks_agree(
        self,
        options: Options,
        parameters: Sequence[tuple[Layout, bool]],
        extras: Mapping[str, str] | None = None,
    ) -> None:
        """Raises on every rank unless all pass the same. `parameters` holds (layout, trainable)."""
        settings = {
            f"parameter {layout.name!r}": f"{layout.dtype.name} {list(layout.shape)}"
            f"{'' if trainable else ', frozen'}"
            for layout, trainable in parameters
        }
        for field, value in asdict(options).items():
            shown = value.name if field == "reduce_dtype" and value else value
            settings[_ARGUMENTS.get(field, field)] = str(shown)
        settings.update(extras or {})
        for layout, _ in parameters:
            settings[f"the shard size of {layout.name!r}"] = str(layout.shard_size)
        first, *others = map(json.loads, self._all_gather_bytes(json.dumps(settings).encode()))
        for rank, other in enumerate(others, start=1):
            if found := _difference(first, other):
                raise MismatchError(
                    f"hsdp(): ranks disagree on {found[0]}: rank 0 has {found[1]} but rank {rank} "
                    f"has {found[2]}; build the same model with the same arguments on every rank",
                    (0, rank),
                )

    def broadcast(
        self, layouts: Sequence[Layout], wholes: Sequence[Any], stream: object = None
    ) -> None:
        """Copies rank 0's values of these parameters to every rank."""
        for batch in batches(layouts):
            self.parameters.broadcast([wholes[index] for index in batch], stream=stream).wait()

    def gather(
        self,
        layouts: Sequence[Layout],
        chunks: Sequence[Any],
        wholes: Sequence[Any],
        stream: object = None,
    ) -> list[Fence]:
        return [
            self.parameters.all_gather(
                [chunks[index] for index in batch],
                [wholes[index] for index in batch],
                shard_size=[layouts[index].shard_size for index in batch],
                stream=stream,
            )
            for batch in batches(layouts)
        ]

    def reduce(
        self,
        options: Options,
        layouts: Sequence[Layout],
        gradients: Sequence[Any],
        accumulators: Sequence[Any],
        chunks: Sequence[Any] | None,
        stream: object = None,
    ) -> Fence:
        """Reduces the gradients of one of `batches`. Without `chunks` it only accumulates."""
        self.reductions += 1
        return self.gradients.reduce_gradients(
            gradients,
            chunks,
            shard_size=[layout.shard_size for layout in layouts],
            level=options.level,
            accumulators=accumulators if options.accumulates else None,
            scale=options.scale,
            reduce_dtype=options.reduce_dtype.name if options.reduce_dtype else None,
            stream=stream,
        )

    def _flush(self, timeout: float | None) -> None:
        if timeout is None:  # At exit each group is left by itself.
            self.gradients._handle.drain()
            self.parameters._handle.drain()

    def _all_gather_bytes(self, text: bytes) -> list[bytearray]:
        sizes = array("q", [0] * self.world_size)
        self.parameters.all_gather(array("q", [len(text)]), sizes).wait()
        texts = [bytearray(size) for size in sizes]
        ranks = range(self.world_size)
        own = [text if rank == self.parameters.rank else None for rank in ranks]
        self.parameters.all_gather(own, texts, owners=ranks).wait()
        return texts
