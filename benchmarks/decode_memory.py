"""Peak memory of one process while it reads thousands of clips, each with a crop of its own.

    python benchmarks/decode_memory.py CORPUS [--clips 5000]

See benchmarks/decode_corpus.py for CORPUS. The cycle collector is off: beside a large heap it rarely runs.
"""

import argparse
import gc
import resource
import sys
from pathlib import Path

from decode import jobs_a, on_keyframe
from decode_contenders import reelfeed_read
from harness import print_machine, print_table

_MAX_GROWTH_MB = 10
_RSS_UNITS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--clips", type=int, default=5000)
    args = parser.parse_args()
    print_machine("av")
    jobs, peaks = jobs_a(args.corpus / "256p", args.clips), {}
    gc.disable()
    for count, job in enumerate(jobs, 1):
        reelfeed_read(on_keyframe(job))
        if count in (args.clips // 50, args.clips // 5, args.clips // 2, args.clips):
            peaks[count] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / _RSS_UNITS_PER_MB
    print_table(["clips read", "peak MB"], [(count, f"{peak:.1f}") for count, peak in peaks.items()])
    growth = max(peaks.values()) - min(peaks.values())
    print(
        f"Grew {growth:.1f} MB; at most {_MAX_GROWTH_MB}: {'met' if growth <= _MAX_GROWTH_MB else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
