"""Builds and loads the C++ half of the simulated device. Nothing here imports torch."""

import ctypes
import functools
import hashlib
import importlib.util
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

_SOURCES = Path(__file__).with_name("native")
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC"]

SyncCallback = ctypes.CFUNCTYPE(None)


class State(ctypes.Structure):
    """The struct of native/state.h."""

    _fields_ = (
        ("num_devices", ctypes.c_int64),
        ("limit_bytes", ctypes.c_int64),
        ("is_shapes_only", ctypes.c_int64),
        ("on_sync", SyncCallback),
        ("allocated_bytes", ctypes.c_int64),
        ("peak_bytes", ctypes.c_int64),
        ("pinned_bytes", ctypes.c_int64),
        ("peak_pinned_bytes", ctypes.c_int64),
        ("moved_bytes", ctypes.c_int64),
        ("uploaded_bytes", ctypes.c_int64),
    )


class Unavailable(Exception):
    """Says why there can be no simulated device here."""


def torch_is_built_for_gpus():
    version = runpy.run_path(str(_TORCH / "version.py"))
    return bool(version["cuda"] or version["hip"])


@functools.cache
def native():
    """The loaded library. The first call must come before torch is imported."""
    if "torch" in sys.modules:
        raise Unavailable("torch was imported before support.gpu. Run `pytest tests/gpu` on its own.")
    library = ctypes.CDLL(str(_built()), ctypes.RTLD_GLOBAL)
    library.shared_state.restype = ctypes.POINTER(State)
    library.count_storage.restype = library.resize_storage.restype = ctypes.c_bool
    for function in (library.count_storage, library.set_default_generator, library.unregister_host_memory):
        function.argtypes = [ctypes.c_void_p]
    for function in (library.resize_storage, library.register_host_memory):
        function.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


@functools.cache
def state():
    return native().shared_state().contents


def _built():
    """The library's file, which is built once for each version of the sources and of torch."""
    digest = hashlib.sha256(repr((_FLAGS, str(_TORCH.resolve()))).encode())
    for file in (*sorted(_SOURCES.iterdir()), _TORCH / "version.py"):
        digest.update(file.read_bytes())
    folder = platformdirs.user_cache_path("reelfeed-tests", ensure_exists=True)
    path = folder / f"simulated-gpu-{digest.hexdigest()[:16]}.so"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _compile(path.with_suffix(".partial")).rename(path)
    return path


def _compile(path):
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("torch has no GPU, and the simulated one needs Linux and g++.")
    libraries = _TORCH.resolve() / "lib"
    command = ["g++", *_FLAGS, "-isystem", _TORCH / "include", _SOURCES / "device.cpp", "-o", path]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
    compiled = subprocess.run(command, capture_output=True, text=True)
    if compiled.returncode:
        raise Unavailable(f"g++ cannot build the simulated GPU:\n{compiled.stderr[-4000:]}")
    return path
