"""Loads the components of a checkpoint through diffusers and transformers, only those that are asked for."""

import importlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from reelfeed.devices import capacity_bytes
from reelfeed.errors import ReelfeedError
from reelfeed.families.runtime.checkpoints import Checkpoint, find_variant
from reelfeed.families.spec import Config

try:
    import accelerate
    import diffusers
    import transformers
    from diffusers.models.modeling_utils import no_init_weights
except ModuleNotFoundError as missing:
    raise ReelfeedError(
        f"Running a model needs {missing.name}. Install reelfeed with its extra `train`."
    ) from None

_BUILDING = threading.RLock()
# Of a GPU's memory. The rest is for the encoder's activations.
_WEIGHTS_SHARE = 0.8


@contextmanager
def building_modules(seed: int = 0) -> Iterator[None]:
    """Hides the libraries' progress bars, and lends them torch's global generator, seeded.

    Modules can initialise from no other generator, so it is put back afterwards. All this is global, so
    threads take turns.
    """
    libraries = (diffusers.utils.logging, transformers.utils.logging)
    with_bars = [library for library in libraries if library.is_progress_bar_enabled()]
    for library in with_bars:
        library.disable_progress_bar()
    try:
        with _BUILDING, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        for library in with_bars:
            library.enable_progress_bar()


def load_components(
    checkpoint: Checkpoint, names: Sequence[str], device: torch.device | str, dtype: torch.dtype
) -> dict[str, Any]:
    if load := getattr(checkpoint, "load", None):  # One of single files knows where each comes from.
        return {name: load(name, torch.device(device), dtype) for name in names}
    folder = checkpoint.folder(names)
    return {name: _load_component(checkpoint, folder, name, device, dtype) for name in names}


def partial_pipeline(class_name: str, checkpoint: Checkpoint, components: dict[str, Any]) -> Any:
    """A stock pipeline with the checkpoint's settings, and None for every other component."""
    pipeline_class = getattr(diffusers, class_name)
    parameters = inspect.signature(pipeline_class).parameters
    index = checkpoint.configs["model_index"]
    absent = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
    settings = {name: index[name] for name in parameters if name in index and not _is_component(index[name])}
    return pipeline_class(**{**absent, **settings, **components})


def _is_component(entry: Any) -> bool:
    """An index names one by its library and class, or by two nulls. A setting may be a list of numbers."""
    return isinstance(entry, list) and all(isinstance(each, str | None) for each in entry)


def empty_module(class_name: str, config: Config) -> Any:
    """A model of diffusers' whose parameters are on the meta device. Its buffers are real."""
    with building_modules(), accelerate.init_empty_weights(), no_init_weights():
        return getattr(diffusers, class_name).from_config(dict(config)).eval()


def _load_component(
    checkpoint: Checkpoint, folder: Path, name: str, device: torch.device | str, dtype: torch.dtype
) -> Any:
    library, class_name = checkpoint.configs["model_index"].get(name, (None, None))
    if library == "ltx2":  # An index names a pipeline's own classes by that pipeline's package.
        library = "diffusers" if hasattr(diffusers, class_name) else "diffusers.pipelines.ltx2"
    elif library not in ("diffusers", "transformers"):
        raise ReelfeedError(
            f"The model_index.json of {folder} names no diffusers or transformers class for {name}. "
            "Restore that file from the original checkpoint."
        )
    # transformers 5 rebuilds this class as Llama 2's tokenizer, which splits Llama 3's words wrongly.
    # Pixtral's processor needs torchvision, and only its tokenizer is used.
    if class_name in ("LlamaTokenizer", "LlamaTokenizerFast", "PixtralProcessor"):
        class_name = "PreTrainedTokenizerFast"
    try:
        classes = importlib.import_module(library)
        # Image processors resize differently with torchvision installed; their Pillow versions never change.
        component_class = getattr(classes, f"{class_name}Pil", None) or getattr(classes, class_name)
        with building_modules():
            if not issubclass(component_class, nn.Module):
                return component_class.from_pretrained(folder / name)
            limits = placement(torch.device(device)) if library == "transformers" else {}
            module, report = component_class.from_pretrained(
                folder / name,
                dtype=dtype,
                use_safetensors=True,
                variant=find_variant(folder / name),
                output_loading_info=True,
                **limits,
            )
    except (OSError, ValueError, AttributeError, SafetensorError) as error:
        raise ReelfeedError(
            f"Cannot load {folder / name}: {error} Copy or download it again, with safetensors weights."
        ) from error
    if report["missing_keys"]:
        raise ReelfeedError(
            f"The weights in {folder / name} lack {min(report['missing_keys'])}, so they do not match "
            "the config beside them. Copy or download both again."
        )
    if not limits:
        return module.to(device)
    # With no room for any layer, transformers would leave all of the computing to the CPU.
    is_all_on_host = all(weight.is_cpu for weight in module.parameters())
    return accelerate.cpu_offload(module, torch.device(device)) if is_all_on_host else module


def placement(device: torch.device) -> dict[str, Any]:
    """Loads straight onto a GPU. Layers that it has no room for stay on the host, and visit it to compute."""
    if device.type != "cuda":
        return {}
    index = torch.cuda.current_device() if device.index is None else device.index
    room_bytes = int(_WEIGHTS_SHARE * capacity_bytes(device)) - torch.cuda.memory_allocated(device)
    max_memory = {index: max(room_bytes, 0), "cpu": 2**62}
    # On a GPU, transformers would fetch kernels from the hub and run them in place of its own layers.
    return {"device_map": "sequential", "max_memory": max_memory, "use_kernels": False}
