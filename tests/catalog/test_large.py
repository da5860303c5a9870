"""Datasets that are too large for memory, shown with small chunks."""

import pyarrow as pa

from reelfeed import storage, tables


def test_a_spilled_table_takes_no_memory_and_leaves_no_file(monkeypatch):
    monkeypatch.setattr(tables, "SPILL_BYTES", 1000)
    before = pa.total_allocated_bytes()
    table = tables.spill(pa.table({"n": range(start, start + 100)}) for start in range(0, 5000, 100))
    assert pa.total_allocated_bytes() == before
    assert list((storage.user_cache_dir() / "temporary").iterdir()) == []
    assert [n for chunk in tables.in_chunks(table) for n in chunk["n"].to_pylist()] == list(range(5000))
