"""The copy to the device. For a GPU it runs on a side stream, while earlier batches are computed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from reelfeed.errors import SettingsError

# Python code reads these, and reading them from a GPU would wait for it.
_HOST_KEYS = {"sample_id", "sample_key", "dataset_id", "seed", "grids"}
_HOST_KEYS |= {"segment_grids", "segment_rows", "segment_is_target", "segment_is_video"}


class Sent(NamedTuple):
    """A batch whose copy may still be running."""

    batch: Any
    in_flight: list[torch.Tensor]
    done: torch.cuda.Event | None


def parse_device(device: str | int | torch.device | None) -> torch.device:
    try:
        parsed = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise SettingsError(
            f"`device` cannot be {device!r}. Name one such as 'cpu', 'cuda' or 'cuda:1'."
        ) from error
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"`device` is {device!r}, but torch sees {torch.cuda.device_count()} GPUs. Name another, or none."
        )
    return parsed


class Transfer:
    """Made on the thread that uses the batches. `send` runs on the threads that read them."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device = device
        self._gpu = (
            (torch.cuda.current_device() if device.index is None else device.index) if pinned else None
        )
        self._stream = torch.cuda.Stream(self._gpu) if device.type == "cuda" else None

    def enter_thread(self) -> None:
        """Pinning memory opens a context on the thread's GPU, which would be GPU 0 for every rank."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def send(self, batch: Any) -> Sent:
        if self._stream is None and self._device.type != "cpu":
            return Sent(_map_tensors(lambda tensor: tensor.to(self._device), batch), [], None)
        if self._gpu is None:
            return Sent(batch, [], None)
        batch = _map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)
        if self._stream is None:
            return Sent(batch, [], None)

        in_flight = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            in_flight.append(tensor.to(self._gpu, non_blocking=True))
            return in_flight[-1]

        with torch.cuda.stream(self._stream):
            return Sent(_map_tensors(copy, batch), in_flight, self._stream.record_event())

    def receive(self, sent: Sent) -> Any:
        """Makes the caller's stream wait for the copy. The caller itself does not wait."""
        if sent.done is not None:
            stream = torch.cuda.current_stream(self._gpu)
            stream.wait_event(sent.done)
            for tensor in sent.in_flight:
                # Or the side stream could reuse the memory while kernels still read it.
                tensor.record_stream(stream)
        return sent.batch


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Unlike `tree_map_only`, this reaches into subclasses of list, and passes over the host's keys."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {
            key: item if key in _HOST_KEYS else _map_tensors(function, item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
