"""Every patch of MindSpore, which the first `hsdp()` applies.

MindSpore's tools take a chunk for a whole tensor, and have no hooks that would correct that. Each
replacement calls the stock code for anything that is no chunk. The targets are private where the
program may have imported the public function already.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import mindspore as ms
from mindspore import amp, nn
from mindspore.experimental import optim
from mindspore.graph._parse.parser import Parser
from mindspore.ops.function import clip_func
from mindspore.train import ModelCheckpoint, serialization

from gradbus._errors import UnsupportedError
from gradbus.mindspore import _adafactor, _cells, _checkpoints, _norms, _optimizers


class _Patch(NamedTuple):
    owner: Any
    name: str
    parameters: str  # Those that the target's signature must begin with.
    replace: Callable[[Any], Any]  # Takes the stock function, and returns its replacement.


def _around(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Passes the stock function to `function`, for targets that only Python calls.

    The graph compiler would see through the wrapper, and compile the stock function instead.
    """

    def replace(stock: Any) -> Any:
        @functools.wraps(stock)
        def replacement(*arguments: Any, **options: Any) -> Any:
            return function(stock, *arguments, **options)

        return replacement

    return replace


def _decorated_function(function: Any) -> Any:
    """Returns the closure cell in which a decorator keeps the function that it has wrapped."""
    wrapped = inspect.unwrap(function)
    cells = getattr(function, "__closure__", None) or ()
    return next((cell for cell in cells if inspect.unwrap(cell.cell_contents) is wrapped), None)


def _patches() -> list[_Patch]:
    def around(owner: Any, name: str, parameters: str, function: Callable[..., Any]) -> _Patch:
        return _Patch(owner, name, parameters, _around(function))

    cell, parameter, saving = nn.Cell, ms.Parameter, _checkpoints
    save = _decorated_function(serialization.save_checkpoint)
    return [
        around(Parser, "analyze_super", "self class_type_node", _cells.resolve_super),
        around(save, "cell_contents", "save_obj ckpt_file_name", saving.save_checkpoint),
        around(serialization, "_update_param", "param new_param", saving.update_parameter),
        around(serialization, "_export", "net", saving.export),
        around(cell, "_save_to_state_dict", "self destination prefix", saving.save_to_state_dict),
        around(cell, "_load_from_state_dict", "self state_dict", saving.load_from_state_dict),
        around(ModelCheckpoint, "_check_save_ckpt", "self cb_params", saving.is_checkpoint_due),
        around(parameter, "set_data", "self data", saving.set_data),
        around(parameter, "clone", "self", saving.copy_parameter),
        around(parameter, "__deepcopy__", "self", saving.copy_parameter),
        around(nn.Optimizer, "__init__", "self learning_rate", _optimizers.init_optimizer),
        around(optim.Optimizer, "__init__", "self params", _optimizers.init_optimizer),
        around(nn.LARS, "__init__", "self", _optimizers.init_lars),
        around(nn.AdaFactor, "init_ada_factor_state", "self beta1", _adafactor.init_state),
        _Patch(nn.AdaFactor, "construct", "self gradients", _adafactor.step),
        _Patch(clip_func, "_cal_total_norm", "x norm_type", _norms.total_norm),
        _Patch(clip_func._ClipByGlobalNorm, "construct", "self x", _norms.clip_by_global_norm),
        _Patch(nn.ClipByNorm, "construct", "self x clip_norm", _norms.clip_one_by_norm),
        _Patch(nn.ClipByNorm, "__getattr__", "self name", _norms.expose_axis),
        _Patch(amp, "_all_finite", "inputs check_overflow_mode", _norms.all_finite),
    ]


@functools.cache
def apply() -> None:
    """Applies all the patches, or none if a target is not what it was in MindSpore 2.10."""
    patches = _patches()
    for owner, name, parameters, _ in patches:
        target, expected = getattr(owner, name, None), parameters.split()
        found = list(inspect.signature(target).parameters) if callable(target) else []
        if found[: len(expected)] != expected:
            shown = f"{owner.__name__}.{name}" if hasattr(owner, "__name__") else "save_checkpoint"
            raise UnsupportedError(
                f"hsdp() must adapt {shown}({', '.join(expected)}), which MindSpore "
                f"{ms.__version__} does not have; use MindSpore 2.10"
            )
    for owner, name, _, replace in patches:
        setattr(owner, name, replace(getattr(owner, name)))
