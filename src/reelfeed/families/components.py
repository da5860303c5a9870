"""Loads the components of a checkpoint through diffusers and transformers, only those that are asked for."""

import importlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.base import Config, Model
from reelfeed.families.checkpoints import RandomCheckpoint
from reelfeed.settings import suggest

try:
    import accelerate
    import diffusers
    import transformers
except ModuleNotFoundError as missing:
    raise ReelfeedError(
        f"Running a model needs {missing.name}. Install reelfeed with its extra `train`."
    ) from None


@contextmanager
def building_modules(seed: int = 0) -> Iterator[None]:
    """Hides the libraries' progress bars, and lends them torch's global generator, seeded.

    Modules can initialise from no other generator, so it is put back afterwards.
    """
    libraries = (diffusers.utils.logging, transformers.utils.logging)
    with_bars = [library for library in libraries if library.is_progress_bar_enabled()]
    for library in with_bars:
        library.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        for library in with_bars:
            library.enable_progress_bar()


def load_components(
    model: Model, names: Sequence[str], device: torch.device | str, dtype: torch.dtype
) -> dict[str, Any]:
    folder = model.checkpoint.folder(names)
    return {name: _load_component(model, folder, name, device, dtype) for name in names}


def partial_pipeline(model: Model, components: dict[str, Any]) -> Any:
    """The family's stock pipeline with the checkpoint's settings, and None for every other component."""
    pipeline_class = getattr(diffusers, model.pipeline_class)
    parameters = inspect.signature(pipeline_class).parameters
    index = model.checkpoint.configs["model_index"]
    absent = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
    settings = {name: index[name] for name in parameters if not isinstance(index.get(name, []), list)}
    return pipeline_class(**{**absent, **settings, **components})


def load_denoiser(
    model: Model, expert: str, device: torch.device | str, dtype: torch.dtype | None, weights_file: str | None
) -> nn.Module:
    if expert not in model.denoiser_components:
        raise SettingsError(
            f"{model.name} has no expert {expert!r}. {suggest(expert, model.denoiser_components)}"
        )
    checkpoint, dtype = model.checkpoint, dtype or torch.float32
    if torch.device(device).type == "meta":
        denoiser = _empty_denoiser(model, expert, checkpoint.declared_configs or checkpoint.configs)
    elif weights_file is not None:
        denoiser = _empty_denoiser(model, expert, checkpoint.configs)
        _fill_from_file(denoiser, Path(weights_file), model)
    elif isinstance(checkpoint, RandomCheckpoint):
        denoiser = _empty_denoiser(model, expert, checkpoint.configs)
        _fill_at_random(denoiser, device, dtype)
    else:
        denoiser = load_components(model, [expert], "cpu", dtype)[expert]

    # diffusers leaves some parameters in float32, and FSDP wants one dtype. Buffers keep their precision.
    for parameter in denoiser.parameters():
        parameter.data = parameter.data.to(dtype)
    model._prepare_denoiser(denoiser)
    placed: nn.Module = denoiser.to(device)
    return placed


def read_safetensors(path: Path, what: str) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise ReelfeedError(f"The {what} {path} is not a file. Check the path.")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise ReelfeedError(
            f"The {what} {path} is not a whole safetensors file ({error}). Download it again; "
            "pickled checkpoints (.ckpt, .pt, .bin) are never read, so convert those first."
        ) from None


def _load_component(
    model: Model, folder: Path, name: str, device: torch.device | str, dtype: torch.dtype
) -> Any:
    library, class_name = model.checkpoint.configs["model_index"].get(name, (None, None))
    if library not in ("diffusers", "transformers"):
        raise ReelfeedError(
            f"The model_index.json of {model.name} names no diffusers or transformers class for {name}. "
            "Restore that file from the original checkpoint."
        )
    # transformers 5 rebuilds this class as Llama 2's tokenizer, which splits Llama 3's words wrongly.
    if class_name in ("LlamaTokenizer", "LlamaTokenizerFast"):
        class_name = "PreTrainedTokenizerFast"
    try:
        classes = importlib.import_module(library)
        # Image processors resize differently with torchvision installed; their Pillow twins never change.
        component_class = getattr(classes, f"{class_name}Pil", None) or getattr(classes, class_name)
        with building_modules():
            if not issubclass(component_class, nn.Module):
                return component_class.from_pretrained(folder / name)
            module, report = component_class.from_pretrained(
                folder / name, dtype=dtype, use_safetensors=True, output_loading_info=True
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
    return module.to(device)


def _empty_denoiser(model: Model, expert: str, configs: Mapping[str, Config]) -> Any:
    """Parameters are on the meta device, and buffers are real."""
    config = configs.get(expert) or configs[model.denoiser_components[0]]
    with building_modules(), accelerate.init_empty_weights():
        return getattr(diffusers, model.denoiser_class).from_config(dict(config)).eval()


def _fill_at_random(denoiser: nn.Module, device: torch.device | str, dtype: torch.dtype) -> None:
    """Draws each tensor in place, so that no float32 copy of a large model ever exists."""
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, parameter in denoiser.named_parameters():
        weight = weights[name] = torch.empty(parameter.shape, device=device, dtype=dtype)
        if weight.ndim > 1:
            bound = 1 / math.sqrt(weight[0].numel())
            weight.uniform_(-bound, bound, generator=generator)
        else:
            weight.fill_(0 if name.endswith("bias") else 1)
    denoiser.load_state_dict(weights, strict=False, assign=True)


def _fill_from_file(denoiser: Any, path: Path, model: Model) -> None:
    """Reads diffusers' key names, or the original ones wherever diffusers can convert them."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    weights = read_safetensors(path, "weights file")
    if any(name.endswith(("scale_weight", "weight_scale", "scaled_fp8")) for name in weights):
        raise ReelfeedError(
            f"{path} holds scaled fp8 weights, which cannot be read. Use its bf16 or fp16 file."
        )
    shapes = {name: tensor.shape for name, tensor in denoiser.state_dict().items()}
    mismatch = f"{path} does not fit the denoiser of {model.name}"
    remedy = "Name as the model a checkpoint of the same family and size."
    if not shapes.keys() <= weights.keys() and model.denoiser_class in SINGLE_FILE_LOADABLE_CLASSES:
        convert = SINGLE_FILE_LOADABLE_CLASSES[model.denoiser_class]["checkpoint_mapping_fn"]
        try:
            weights = convert(checkpoint=weights, config=denoiser.config)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ReelfeedError(f"{mismatch}: its keys cannot be converted ({error}). {remedy}") from error
    for name, shape in shapes.items():
        if name not in weights:
            raise ReelfeedError(f"{mismatch}: it lacks {name}. {remedy}")
        if weights[name].shape != shape:
            raise ReelfeedError(
                f"{mismatch}: {name} is {tuple(weights[name].shape)}, not {tuple(shape)}. {remedy}"
            )
    denoiser.load_state_dict({name: weights[name] for name in shapes}, assign=True)
