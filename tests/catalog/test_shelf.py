"""Fingerprints stay out of memory, and out of the tables that are copied and sorted."""

import numpy as np
import pyarrow as pa

from reelfeed import tables
from reelfeed.catalog.remembering import KEY, Memory, recall_or_work_out
from reelfeed.catalog.shelf import Shelf
from reelfeed.workers import Ranks


def test_each_key_gets_the_number_of_its_bytes_whether_they_are_new_or_recalled(tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path))
    monkeypatch.setattr(tables, "SPILL_BYTES", 100)
    monkeypatch.setattr("reelfeed.catalog.remembering._MOST_ROWS", 7)
    memory = Memory("shelved", pa.schema([KEY, ("data", pa.large_binary())]))
    values = [bytes([number]) * 1000 * number if number % 5 else None for number in range(40)]

    for numbers in (np.arange(20), np.random.default_rng(0).integers(40, size=60)):
        keys, shelf = pa.array([bytes([number]) * 16 for number in numbers], KEY.type), Shelf()

        def work(places, keys=keys):
            for key in keys.take(places).to_pylist():
                memory.add([row := {"key": key, "data": values[key[0]]}], 0)
                yield row

        found = recall_or_work_out(memory, keys, ["data"], numbers, work, Ranks(), shelf)
        assert [shelf[at] for at in found["data"].to_pylist()] == [values[at] or b"" for at in numbers]
        assert found.nbytes < 1000


def test_a_slice_is_put_without_the_rest_of_its_array():
    shelf, values = Shelf(), pa.array([b"one", b"two", b"three", b"four"], pa.large_binary())
    numbers = [
        number for part in (values[1:3], values[:0], values[3:]) for number in shelf.put(part).to_pylist()
    ]
    assert [shelf[number] for number in numbers] == [b"two", b"three", b"four"]
