"""Keeps Dynamo out of gradbus's functions that PyTorch calls within a compiled model or step."""

import inspect
from collections.abc import Iterable

import torch

from gradbus.torch._patches.target import find, optional


@optional("torch.compile may trace gradbus, and fail on a DDP model that has buffers")
def hide_from_dynamo(values: Iterable[object]) -> None:
    """Hides the functions among `values`, and whatever they call.

    Unlike `torch.compiler.disable`, this costs a call nothing and does not import Dynamo.
    """
    frames = torch._C._dynamo.eval_frame
    skip = find(frames, "_FrameAction").SKIP
    with_callees = find(frames, "_FrameExecStrategy")(skip, skip)
    for function in filter(inspect.isfunction, values):
        find(frames, "set_code_exec_strategy")(function.__code__, with_callees)
