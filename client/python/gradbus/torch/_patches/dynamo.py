"""Keeps Dynamo out of the backend's methods, which PyTorch's C++ calls within a compiled model."""

import inspect

import torch

from gradbus.torch._patches.target import find, optional


@optional("torch.compile may fail on a DDP model that has buffers")
def hide_from_dynamo(*classes: type) -> None:
    """Unlike `torch.compiler.disable`, this costs a call nothing and does not import Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = find(frames, "_FrameAction").SKIP
    with_callees = find(frames, "_FrameExecStrategy")(skip, skip)
    for each in classes:
        for method in filter(inspect.isfunction, vars(each).values()):
            find(frames, "set_code_exec_strategy")(method.__code__, with_callees)
