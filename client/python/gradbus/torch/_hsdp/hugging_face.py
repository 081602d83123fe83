"""Generates with, saves and loads Hugging Face models under `hsdp()`."""

import copy
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.export import await_all_ranks, distinct_tensors, rank_0_writes, write_file
from gradbus.torch._hsdp.meshes import spec_for
from gradbus.torch._hsdp.shards import as_parameter, shard_of
from gradbus.torch._hsdp.unit import ForwardMethod, TorchUnit
from gradbus.torch._tensors import local_part


def adapt(unit: TorchUnit) -> None:
    """Makes the module's `generate` and `save_pretrained` work, if it has them."""
    module: Any = unit.module
    if callable(getattr(module, "generate", None)) and not isinstance(module.generate, nn.Module):
        vars(module)["generate"] = _Generate(unit, module.generate)
    if hasattr(module, "config") and callable(getattr(module, "save_pretrained", None)):
        vars(module)["save_pretrained"] = _SavePretrained(module)
    # PEFT calls its base model's `forward` directly, which skips that model's hooks.
    if hasattr(type(module), "get_base_model") and (base := unit_of(module.get_base_model())):
        unit.owners += [owner for owner in base.owners if owner not in unit.owners]


class _Generate(ForwardMethod):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A rank whose text has ended must go on gathering with the others.
        if hasattr(self._module, "generation_config") and not unit_of(self._module).is_borrowed():
            kwargs.setdefault("synced_gpus", dist.get_world_size() > 1)
        return super().__call__(*args, **kwargs)


class _SavePretrained:
    """`save_pretrained`, with weights that rank 0 gathers and writes one at a time."""

    def __init__(self, module: Any) -> None:
        self._module, self._method = module, module.save_pretrained
        functools.update_wrapper(self, self._method, updated=())

    def __call__(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if unit_of(module).is_borrowed() or kwargs.get("state_dict") is not None:
            return self._method(save_directory, *args, **kwargs)
        if args or kwargs.get("push_to_hub"):
            raise UnsupportedError(
                "under hsdp(), save_pretrained() takes its options by name, and cannot push to the "
                "Hub; save to a folder, and upload that"
            )
        await_all_ranks(module, "save_pretrained")
        kwargs.update(is_main_process=dist.get_rank() == 0)
        kwargs.pop("state_dict", None)
        with rank_0_writes() as attempt:
            if getattr(module, "peft_config", None):  # PEFT gathers the adapters, which are small.
                self._method(save_directory, **kwargs)
            else:
                self._save(Path(save_directory), attempt, kwargs)
        return None

    def _save(self, folder: Path, attempt: Callable[..., Any], options: dict[str, Any]) -> None:
        from huggingface_hub import split_state_dict_into_shards_factory  # noqa: PLC0415

        tensors = distinct_tensors(self._module)
        for name in getattr(self._module, "_keys_to_ignore_on_save", None) or ():
            tensors.pop(name, None)
        variant = f".{options['variant']}" if options.get("variant") else ""
        split = split_state_dict_into_shards_factory(
            tensors,
            get_storage_size=lambda tensor: tensor.numel() * tensor.itemsize,
            filename_pattern=f"model{variant}{{suffix}}.safetensors",
            max_shard_size=options.get("max_shard_size", "50GB"),
        )
        attempt(folder.mkdir, parents=True, exist_ok=True)
        for file, names in split.filename_to_tensors.items():
            write_file(folder / file, {name: tensors[name] for name in names}, attempt)
        index = folder / f"model.safetensors.index{variant}.json"
        if split.is_sharded:
            contents = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            attempt(index.write_text, json.dumps(contents, indent=2))
        # `from_pretrained` would prefer, or mix in, the files of an earlier save.
        earlier = [*folder.glob(f"model{variant}-?????-of-?????.safetensors")]
        earlier.append(folder / f"model{variant}.safetensors" if split.is_sharded else index)
        for path in earlier:
            if path.name not in split.filename_to_tensors:
                attempt(path.unlink, missing_ok=True)
        attempt(self._save_configuration, folder)

    def _save_configuration(self, folder: Path) -> None:
        from transformers.dynamic_module_utils import custom_object_save  # noqa: PLC0415

        module = self._module
        module.config.dtype = str(module.dtype).removeprefix("torch.")
        module.config.architectures = [type(module).__name__]
        if module._auto_class is not None:
            custom_object_save(module, folder, config=module.config)
        module.config.save_pretrained(folder)
        if module.can_generate():
            module.generation_config.save_pretrained(folder)


def load_pretrained(
    model: Any,
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    **options: Any,
) -> Any:
    """Loads a Hugging Face checkpoint straight into a sharded model's chunks, and returns `model`.

    `name` and `options` are those of `from_pretrained`, which also initializes whatever the
    checkpoint lacks. A model on the meta device moves to `device`, by default the current GPU if
    there is one. Every rank must call it.
    """
    if not (hasattr(model, "_load_pretrained_model") and any(map(shard_of, model.parameters()))):
        raise InvalidArgumentError(
            f"load_pretrained() needs a model of Transformers under hsdp(), not a "
            f"{type(model).__name__}"
        )
    if getattr(model, "peft_config", None):
        raise InvalidArgumentError(
            "load_pretrained() cannot load into PEFT's layers; load the base model, then add the "
            "adapters, and apply hsdp() to the result too"
        )
    loaded = _loader_for(model).from_pretrained(
        name, config=copy.deepcopy(model.config), dtype=model.dtype, **options
    )
    if any(parameter.is_meta for parameter in model.parameters()):
        model.to_empty(device=device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # A checkpoint leaves out buffers such as rotary frequencies, which `to_empty` has wiped.
    for path, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(loaded.get_buffer(path))
    model.load_state_dict(loaded.state_dict())
    if model.can_generate():
        model.generation_config = loaded.generation_config
    return model


def _loader_for(model: Any) -> Any:
    """Returns a class whose `from_pretrained` reads only this rank's chunks of `model`.

    Transformers does that for the DTensors that it finds in a new model. It maps other parameters
    from the file, which reads nothing until their rows are copied.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping  # noqa: PLC0415
    from transformers.core_model_loading import WeightConverter  # noqa: PLC0415

    # It would split, join and transpose the chunks as if they were whole. Only stacking the experts
    # of a mixture, into three dimensions, knows of chunks.
    converts = any(
        isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model)
    )

    def build(_: type, *args: Any, **kwargs: Any) -> nn.Module:
        empty: nn.Module = type(model)(*args, **kwargs)
        for path, parameter in model.named_parameters(remove_duplicate=False):
            shard, (owner, _, name) = shard_of(parameter), path.rpartition(".")
            if shard and not shard.inner and (parameter.ndim == 3 or not converts):
                local = local_part(parameter).to("meta")
                spec = spec_for(
                    shard.spec.mesh, shard.spec.placements, parameter.shape, local.dtype
                )
                chunks = as_parameter(local, spec, requires_grad=parameter.requires_grad)
                empty.get_submodule(owner)._parameters[name] = chunks  # type: ignore[assignment]
        return empty

    members = {"__new__": build, "__module__": type(model).__module__}
    return type(type(model).__name__, (type(model),), members)
