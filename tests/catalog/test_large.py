"""Datasets that are too large for memory, shown with small chunks."""

import dataclasses
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import reelfeed as rf
from reelfeed import storage, tables
from reelfeed.catalog import scanning
from reelfeed.datasets import lookups
from support.catalogs import catalog_of, image
from support.media import write_image, write_video


def shrink_chunks(monkeypatch, num_rows=3):
    for name, module in list(sys.modules.items()):
        if name.startswith("reelfeed") and "CHUNK_ROWS" in vars(module):
            monkeypatch.setattr(module, "CHUNK_ROWS", num_rows)
    monkeypatch.setattr(tables, "SPILL_BYTES", 0)


def test_a_spilled_table_takes_no_memory_and_leaves_no_file(monkeypatch):
    monkeypatch.setattr(tables, "SPILL_BYTES", 1000)
    before = pa.total_allocated_bytes()
    table = tables.spill(pa.table({"n": range(start, start + 100)}) for start in range(0, 5000, 100))
    assert pa.total_allocated_bytes() == before
    assert list((storage.user_cache_dir() / "temporary").iterdir()) == []
    assert [n for chunk in tables.in_chunks(table) for n in chunk["n"].to_pylist()] == list(range(5000))


def test_a_full_disk_is_named(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(tables, "SPILL_BYTES", 0)
    table, limits = pa.table({"n": np.arange(2**21)}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(rf.ReelfeedError, match="REELFEED_HOME"):
            tables.spill([table])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_texts_whose_hashes_are_equal_are_told_apart(monkeypatch):
    shrink_chunks(monkeypatch)
    real = lookups._hashes
    monkeypatch.setattr(lookups, "_hashes", lambda texts, seed: real(texts, seed) % (2**60 if seed else 2))
    keys = pa.chunked_array([["a", None, "b", "c"], ["b", "", "d"]])
    assert lookups.index_in(pa.array(["b", None, "", "e", "d"]), keys).tolist() == [2, -1, 5, -1, 6]


def test_small_chunks_give_the_same_catalog_and_plan(tmp_path, monkeypatch):
    """The first rows say nothing of where paths start, of decimal commas, or of what labels are."""
    data = tmp_path / "data"
    (data / "lists").mkdir(parents=True)
    write_video(data / "Clip.mp4", 40)
    for number in range(6):
        write_image(data / f"{number}.png", 64, 48 + 16 * (number % 2), index=number)
    (data / "empty.png").touch()
    rows = [
        *((f"lost{number}.png", "1,234", "1", None, None) for number in range(4)),
        *((f"{number}.png", f"{number},5", "cat", None, "1.png" if number else None) for number in range(6)),
        *(("clip", "7", "dog", start, None) for start in ("0", "0:01", "soon")),
        *((name, "7", "dog", None, None) for name in ("empty.png", None, "2.png")),
    ]
    names = ["path", "score", "label", "start", "mask_path"]
    table = pa.table(list(map(list, zip(*rows, strict=True))), names)
    captions = [f"['take {n}', 'shot {n}']" if n % 5 == 4 else f"take {n}" for n in range(len(rows))]
    pq.write_table(table.append_column("caption", [captions]), data / "lists" / "all.parquet")

    def results():
        catalog = rf.scan(data, where="score > 0.7", trigger="ohwx", scan_workers=1)
        plan = rf.plan(catalog, resolution=[32, 48], frames=[1, 5], clips="chunks", holdout=0.3)
        arrays = [each.tolist() for each in (*plan.clips, plan.buckets, plan.bucket_ids, plan.held_out)]
        about = catalog.table.schema, catalog.warnings, catalog.label_names, plan.fingerprint
        return catalog.table.to_pylist(), arrays, about, plan.skipped.to_pylist()

    expected = results()
    assert len(expected[1][0]) > 10 and len(expected[3]) > 5
    shrink_chunks(monkeypatch)
    monkeypatch.setattr(scanning, "_FILES_AT_ONCE", 6)
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    assert results() == expected
    monkeypatch.setattr(scanning, "_MOST_PARTS", -9)  # The remembered probes are also rewritten.
    assert results() == expected
    remembered = scanning.ProbeMemory(str(data)).recall(pa.array([f"{data}/5.png"]), verified=False)
    assert sum(map(len, remembered)) == 1


def test_a_scan_never_holds_a_whole_column_of_text(tmp_path):
    """Nothing can then overflow an array's 2 GiB. Arrow's peak needs a process of its own."""
    texts = [f"{'long/' * 100}{number}.jpg" for number in range(20_000)]
    sides = np.full(len(texts), 512)
    table = pa.table({"path": texts, "caption": texts, "width": sides, "height": sides})
    pq.write_table(table, tmp_path / "all.parquet", 500)
    script = (
        "import sys, pyarrow as pa, reelfeed.tables as tables\n"
        "tables.CHUNK_ROWS, tables.SPILL_BYTES = 500, 0\n"
        "import reelfeed as rf\n"
        "assert len(rf.plan(rf.scan(sys.argv[1], trust_table=True))) == 20_000\n"
        "print(pa.default_memory_pool().max_memory())"
    )
    peak_bytes = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "all.parquet"]))
    assert peak_bytes < table["path"].nbytes * 0.75


def test_a_plan_works_past_2_gib_of_locations():
    """The chunks share their memory."""
    small = catalog_of(image(512, 512, location="a" * 2**20), image(8, 8, location="b" * 2**20))
    catalog = dataclasses.replace(small, table=pa.concat_tables([small.table] * 1100))
    with pytest.raises(pa.ArrowInvalid, match="overflow"):
        catalog.table["location"].combine_chunks()
    plan = rf.plan(catalog)
    assert (len(plan), len(plan.skipped)) == (1100, 1100)
    assert plan.files([1099, 0], "location")[0].to_pylist() == ["a" * 2**20] * 2
