"""Functions for worker processes that misbehave as a decoder might."""

import ctypes
import os
import re
import time
from pathlib import Path


def act(location, outputs=()):
    print("noise on stdout")
    if location == "crash":
        ctypes.string_at(0)
    if location == "killed":
        os.kill(os.getpid(), 9)
    if location == "hang":
        time.sleep(600)
    if location == "slow":
        time.sleep(0.5)
    if location == "raise":
        raise IndexError("no such frame")
    for number, output in enumerate(outputs, 1):
        output[:] = number
    return os.getpid()


def weigh(location, data):
    act(location)
    return [len(data), sum(data[::1000])]


def measure_all(name, files, data=None):
    """A member of a tar has no name here, so its bytes say what it does."""
    from reelfeed.media.scanned import measure_all

    for location, _ in files:
        act(Path(location).stem)
    for fault in re.findall(b"please (crash|hang)", data or b""):
        act(fault.decode())
    return measure_all(name, files, data)


def read_clips(location, *arguments, outputs):
    from reelfeed.encoding.worker import read_clips

    act(Path(location).stem)
    return read_clips(location, *arguments, outputs=outputs)


def decode_samples(location, tasks, outputs):
    from reelfeed.loading.pixels.decode import decode_samples

    for task in tasks:
        act(Path(task["location"]).stem)
    return decode_samples(location, tasks, outputs)
