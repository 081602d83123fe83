"""Has `nn.AdaFactor` take its means over whole parameters. See _patches.py."""

import math
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import ops

from gradbus.mindspore._chunks import layout_of, set_layout
from gradbus.mindspore._norms import sum_over_chunks


def init_state(stock: Any, optimizer: Any, beta1: float) -> None:
    """Notes which parts of the state are chunks: those that have the parameter's rows."""
    stock(optimizer, beta1)
    layouts = [layout_of(parameter) for parameter in optimizer.parameters]
    for index, layout in enumerate(layouts):
        if layout is None:
            continue
        *outer, columns = layout.shape
        if not outer:
            set_layout(optimizer.exp_avg_sq[index], layout)
            continue
        set_layout(optimizer.exp_avg_sq_row[index], replace(layout, shape=tuple(outer)))
        if len(outer) > 1:
            shape = (*outer[:-1], columns)
            set_layout(optimizer.exp_avg_sq_col[index], replace(layout, shape=shape))
    if any(layouts):
        optimizer.gradbus_layouts = tuple(
            (each.shard_size, each.shape[0], math.prod(each.shape)) if each else ()
            for each in layouts
        )


def step(stock: Any) -> Any:
    def construct(self: Any, gradients: Any) -> Any:
        if not hasattr(self, "gradbus_layouts"):
            return stock(self, gradients)
        rate = self.get_lr()
        self.assignadd(self.global_step, self.global_step_increase_tensor)
        number = ops.assign_add(self.step, 1)
        if self.scale_lr and self.relative_step:
            rate = ops.minimum(1e-6 * number if self.warmup_init else 1e-2, 1 / number.sqrt())
        decay = 1 - ops.pow(number, self.decay_rate)
        for index, layout in enumerate(self.gradbus_layouts):
            tensors = (
                gradients[index],
                self._parameters[index],
                self.exp_avg[index],
                self.exp_avg_sq_row[index],
                self.exp_avg_sq_col[index],
                self.exp_avg_sq[index],
            )
            if layout:
                _update_chunk(self, layout, rate, decay, tensors)
            else:
                settings = self.eps, self.clip_threshold, self.beta1, decay, self.weight_decay, rate
                self.fused_ada_factor(*settings, *tensors)
        return (True,) * len(gradients)

    return ms.jit(construct)


def _whole_sum(values: Any, shard_size: int) -> Any:
    return sum_over_chunks(values.reshape(-1), (shard_size,))


def _average_into(state: Any, decay: Any, value: Any) -> Any:
    average = decay * state.astype(ms.float32) + (1 - decay) * value
    ops.assign(state, average.astype(state.dtype))
    return average


def _update_chunk(optimizer: Any, layout: Any, rate: Any, decay: Any, tensors: Any) -> Any:
    shard_size, rows, elements = layout
    gradient, parameter, momentum, row_state, column_state, state = tensors
    gradient, values = gradient.astype(ms.float32), parameter.astype(ms.float32)
    if optimizer.scale_parameter:
        size = (_whole_sum(values.square().sum(), shard_size) / elements).sqrt()
        rate = rate * ops.maximum(optimizer.eps[1], size)

    squares = gradient.square() + optimizer.eps[0]
    if gradient.ndim == 1:
        deviation = _average_into(state, decay, squares).sqrt()
    else:
        by_row = _average_into(row_state, decay, squares.mean(-1))
        if gradient.ndim == 2:
            row_mean = _whole_sum(by_row.sum(), shard_size) / rows
            column_means = _whole_sum(squares.sum(0), shard_size) / rows
        else:  # Each of the chunk's matrices is whole.
            row_mean, column_means = by_row.mean(-1, True), squares.mean(-2)
        by_column = _average_into(column_state, decay, column_means)
        deviation = (by_row / row_mean).sqrt().expand_dims(-1) * by_column.sqrt().expand_dims(-2)
    update = gradient / ops.maximum(deviation, 1e-30)

    size = (_whole_sum(update.square().sum(), shard_size) / elements).sqrt()
    update = update * rate / ops.maximum(size / optimizer.clip_threshold, 1.0)
    if optimizer.use_first_moment:
        update = _average_into(momentum, optimizer.beta1, update)
    update = update + values * optimizer.weight_decay * rate
    return ops.assign(parameter, (values - update).astype(parameter.dtype))
