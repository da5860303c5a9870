"""Reading large layouts, and the size of the report on a million samples.

    python benchmarks/layouts.py [--folder DIR] [--build-only]

The media files of the layouts are empty, since listing opens none. The report gets its hardest input:
pictures of pure noise, and long captions full of characters that must be escaped.
"""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from harness import interleave, print_machine, print_table

import reelfeed as rf
from reelfeed.api.scan import list_dataset
from reelfeed.datasets import ScanSettings
from reelfeed.report import write_report
from reelfeed.scheduling import ScheduleSettings, forecast

NUM_FILES = 100_000
NUM_ROWS = 1_000_000
MOST_REPORT_MB = 20
CAPTION = (
    "A brown dog runs, ears flying, along a wet beach at dusk while the camera follows it from the left."
)


def build(root):
    paths = [f"clips/{number // 1000:03d}/{number:06d}.mp4" for number in range(NUM_FILES)]
    for path in map(root.joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.with_suffix(".txt").write_text(CAPTION)
    with open(root / "rows.csv", "w") as csv, open(root / "rows.jsonl", "w") as jsonl:
        csv.write("path,caption,start,end,score\n")
        for row in range(NUM_ROWS):
            start, path = row // NUM_FILES, paths[row % NUM_FILES]
            cells = {"path": path, "caption": CAPTION, "start": start, "end": start + 1, "score": row % 7}
            csv.write(f'{path},"{CAPTION}",{start},{start + 1},{row % 7}\n')
            jsonl.write(json.dumps(cells) + "\n")
    (root / "labels.csv").write_text(
        "".join(f"{paths[row % NUM_FILES]} {row % 400}\n" for row in range(NUM_ROWS))
    )

    with av.open(root / "noise.mp4", "w") as container:
        stream = container.add_stream("libx264", 16, width=320, height=192, options={"preset": "ultrafast"})
        for pixels in np.random.default_rng(0).integers(256, size=(5, 192, 320, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def time_layouts(root):
    def reader(name, **options):
        return lambda: list_dataset(str(root / name), ScanSettings(**options))

    rows = f"{NUM_ROWS:,} rows over {NUM_FILES:,} files"
    cases = {
        f"Folder of {NUM_FILES:,} files, each with a sidecar": reader("clips"),
        f"CSV with times and a filter, {rows}": reader("rows.csv", where="score > 0"),
        f"JSONL with times and a filter, {rows}": reader("rows.jsonl", where="score > 0"),
        f"`path label` list, {rows}": reader("labels.csv"),
    }
    print_table(
        ["Layout", "Seconds"], [[name, f"{seconds:.1f}"] for name, seconds in interleave(cases, 1).items()]
    )


def measure_report(root, output):
    """A million files that give a sample, and a tenth as many that are skipped."""
    seed, count = rf.scan(root / "noise.mp4"), NUM_ROWS + NUM_ROWS // 10
    table, numbers = seed.table.take(np.zeros(count, int)), pa.array(np.arange(count)).cast(pa.string())
    captions = pc.binary_join_element_wise(numbers, '<"&"> ' * 40, " ")
    reasons = pc.binary_join_element_wise("rows.csv, line ", numbers, ": there is no such file.", "")
    columns = {
        "path": pc.binary_join_element_wise("clips/", numbers, ".mp4", ""),
        "captions": pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), captions),
        "reason": pc.if_else(np.arange(count) >= NUM_ROWS, reasons, None),
    }
    table = pa.table({name: columns.get(name, table[name]) for name in table.column_names}, table.schema)
    plan = rf.plan(dataclasses.replace(seed, table=table), "wan2.1-t2v", frames=5)
    outlook = forecast(plan.workload(), ScheduleSettings(batch_size=8), 64)

    start = time.perf_counter()
    write_report(plan, output / "report.html", outlook)
    seconds = time.perf_counter() - start
    page_mb, table_mb = (
        (output / name).stat().st_size / 1e6 for name in ("report.html", "report.files.parquet")
    )
    verdict = f"page under {MOST_REPORT_MB} MB: {'met' if page_mb < MOST_REPORT_MB else 'MISSED'}"
    print_table(
        ["Samples", "Page, MB", "Table beside it, MB", "Seconds", "Target"],
        [[f"{len(plan):,}", f"{page_mb:.1f}", f"{table_mb:.1f}", f"{seconds:.1f}", verdict]],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="Keeps the generated files, 1 GB, for the next run.")
    parser.add_argument("--build-only", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(flags.folder or Path(temporary, "data"))
        if not (root / "noise.mp4").exists():
            build(root)
        if not flags.build_only:
            print_machine("pyarrow")
            time_layouts(root)
            measure_report(root, Path(temporary))


if __name__ == "__main__":
    main()
