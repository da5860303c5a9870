"""The functions of `torch.cuda` for the simulated device. `torch.accelerator` reaches its streams unaided."""

import os
import types

import torch
from torch import accelerator

from support.gpu import simulation
from support.gpu.library import native, state

_NUM_DEVICES = len(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(","))
_stock_resize, _stock_compile = torch.UntypedStorage.resize_, torch.compile


def install():
    state().num_devices = _NUM_DEVICES
    _set_memory_fraction(1.0)
    generator = torch.Generator("cuda:0")
    native().set_default_generator(generator._cdata)

    # torch.compile tells torch's functions apart by identity, so no function here serves under two names.
    vars(torch.cuda).update(
        _initialized=True,
        default_generators=(generator,) * _NUM_DEVICES,
        is_available=lambda: True,
        device_count=lambda: _NUM_DEVICES,
        current_device=lambda: accelerator.current_device_index(),
        set_device=lambda device: accelerator.set_device_index(_index(device)),
        _exchange_device=lambda index: _exchange_device(index),
        _maybe_exchange_device=lambda index: _exchange_device(index),
        get_device_properties=_properties,
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: accelerator.current_stream(_index(device)),
        default_stream=_default_stream,
        set_stream=_set_stream,
        synchronize=lambda device=None: accelerator.synchronize(_index(device)),
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: _free_and_total_bytes(),
        set_per_process_memory_fraction=_set_memory_fraction,
        cudart=_runtime,
        **_memory_functions(),
    )
    vars(accelerator).update(
        get_memory_info=lambda device=None: _free_and_total_bytes(), **_memory_functions()
    )
    vars(torch.cuda.random).update(
        device_count=torch.cuda.device_count, current_device=torch.cuda.current_device
    )
    torch._C._cuda_getDevice = lambda: accelerator.current_device_index()
    torch._C._host_emptyCache = lambda: _empty_host_cache()
    torch._C._accelerator_emptyHostCache = lambda: _empty_host_cache()
    torch.UntypedStorage.resize_ = _resize_storage
    torch.compile = _compile


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, f"cuda:{_index(device)}", priority=priority)


class _EventType(type):
    """The methods of torch.Event and torch.Stream refuse a subclass of Event, so Event makes plain ones."""

    def __call__(cls, enable_timing=False, blocking=False, interprocess=False):
        return torch.Event("cuda", enable_timing=enable_timing, blocking=blocking)

    def __instancecheck__(cls, instance):
        return isinstance(instance, torch.Event)


class Event(metaclass=_EventType):
    pass


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _exchange_device(index):
    if index < 0:
        return -1
    before = accelerator.current_device_index()
    accelerator.set_device_index(index)
    return before


def _default_stream(device=None):
    current = torch.cuda.current_stream(device)
    return torch.Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def _set_stream(stream):
    with torch.cuda.device(stream.device):
        accelerator.set_stream(stream)


def _properties(device=None):
    card = simulation.current_card
    major, minor = card.capability
    return types.SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=card.total_bytes, multi_processor_count=132
    )


def _memory_functions():
    """Nothing is cached or fragmented, so the memory reserved is the memory allocated."""
    return {
        "memory_allocated": lambda device=None: state().allocated_bytes,
        "memory_reserved": lambda device=None: state().allocated_bytes,
        "max_memory_allocated": lambda device=None: state().peak_bytes,
        "max_memory_reserved": lambda device=None: state().peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(
            state(), "peak_bytes", state().allocated_bytes
        ),
        "empty_cache": lambda: None,
    }


def _free_and_total_bytes():
    total_bytes = simulation.current_card.total_bytes
    return total_bytes - state().allocated_bytes, total_bytes


def _set_memory_fraction(fraction, device=None):
    state().limit_bytes = int(fraction * simulation.current_card.total_bytes)


def _empty_host_cache():
    native().empty_host_cache()


def _runtime():
    """The calls that pin memory which is already allocated. Zero is CUDA's code for success."""

    def register(address, size_bytes, flags):
        native().register_host_memory(address, size_bytes)
        return 0

    def unregister(address):
        native().unregister_host_memory(address)
        return 0

    return types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)


def _resize_storage(storage, size_bytes):
    if storage.device.type != "cuda":
        return _stock_resize(storage, size_bytes)
    if not native().resize_storage(storage._cdata, size_bytes):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size_bytes} bytes.")
    return storage


def _compile(model=None, *, backend="inductor", **options):
    """Traces, decomposes and partitions as Inductor does, and then runs the graphs without Triton."""
    if backend == "inductor":
        backend, options = "aot_eager_decomp_partition", options | {"mode": None, "options": None}
    return _stock_compile(model, backend=backend, **options)
