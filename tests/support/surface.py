"""Lists every public name, argument, flag and recipe key, one on each line."""

import argparse
import dataclasses
import importlib
import inspect
import types

import reelfeed as rf
from reelfeed.cli.flags import Parser
from reelfeed.cli.main import _COMMANDS
from reelfeed.training.method_settings import _OPTIMIZERS

# Users get these from reelfeed, and call only the members that the manual names.
_DOCUMENTED = {
    "Catalog": "data table layout warnings label_names skipped filter",
    "Plan": "catalog buckets bucket_ids repeats held_out skipped skipped_clips fingerprint describe "
    "save open sample_keys filter exclude score",
    "Cache": "__init__ name location spec buckets bucket_ids held_out failed fingerprint describe "
    "sample_keys filter exclude",
    "FrameRule": "__init__ step first first_latents step_latents",
}
_DROP_INS = {
    "bernini": "bernini_process_sample",
    "nemo": "build_text_to_image_multiresolution_dataloader build_video_multiresolution_dataloader "
    "import_cache",
    "veomni": "build_dummy_dataset",
    "vjepa2": "init_data init_data_miniimagenet",
}
# Users only read these, so how they are built is no promise.
_RESULTS = {"Forecast", "TrainResult", "MediaInfo", "Clip", "NoSamplesError"}
_INTERNAL = {"padded_length", "token_mask", "check_size", "system_prompt"}


def public_surface():
    return sorted({*_module_lines("rf", rf), *_drop_in_lines(), *_command_lines()})


def _drop_in_lines():
    for system, names in _DROP_INS.items():
        module = importlib.import_module(f"reelfeed.compat.{system}")
        for name in names.split():
            yield (path := f"{module.__name__}.{name}")
            yield from _argument_lines(path, getattr(module, name))


def _module_lines(prefix, module):
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        yield path
        if isinstance(value, types.ModuleType):
            yield from _module_lines(path, value)
        elif inspect.isclass(value) and value.__module__.startswith("reelfeed"):
            yield from _class_lines(path, value)
        elif inspect.isfunction(value):
            yield from _argument_lines(path, value)


def _class_lines(path, cls):
    if issubclass(cls, rf.families.Model) and cls is not rf.families.Model:
        return  # It has the members of Model.
    members = {*vars(cls), *inspect.get_annotations(cls)} - _INTERNAL
    if cls.__name__ in _RESULTS:
        members.discard("__init__")
    if cls.__name__ in _DOCUMENTED:
        members = _DOCUMENTED[cls.__name__].split()
    for name in members:
        member = getattr(cls, name, None)
        if name == "__init__":
            yield from _argument_lines(path, cls)
        elif not name.startswith("_"):
            yield f"{path}.{name}"
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from _argument_lines(f"{path}.{name}", member)


def _argument_lines(path, function):
    """A position is part of the promise, and so is a default."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            continue
        default = "" if each.default is each.empty else f"={_shown(each.default)}"
        yield f"{path}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"


def _shown(value):
    is_plain = isinstance(value, bool | int | float | str | tuple | None) or dataclasses.is_dataclass(value)
    return repr(value) if is_plain else "..."


def _command_lines():
    for command in _COMMANDS:
        parser = Parser()
        importlib.import_module(f"reelfeed.cli.{command}").add_flags(parser)
        for action in parser._actions:
            names = action.option_strings or [action.dest.upper()]
            yield from (f"reelfeed {command} {name}" for name in names)
            choices = str(action.metavar).removesuffix(",...")
            named = _OPTIMIZERS if action.dest == "optimizer" else ()  # It also takes an import path.
            for choice in action.choices or (choices[1:-1].split(",") if choices[0] == "{" else named):
                yield f"reelfeed {command} {names[0]} {choice}"
            if action.dest not in ("help", "config") and not isinstance(action, argparse._StoreFalseAction):
                yield f"recipe {action.dest}"


if __name__ == "__main__":
    print("\n".join(public_surface()))
