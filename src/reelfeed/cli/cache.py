"""`reelfeed cache`."""

import argparse
from typing import Any

import pyarrow as pa

from reelfeed.cache import Cache, upkeep
from reelfeed.cache.parts import as_ranges
from reelfeed.cli.printing import count_of, print_json, print_on_rank0, print_reasons, print_table, size_of
from reelfeed.devices import choose_device
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.settings import warn_of_no_effect

_SAMPLES = 8
# The flags that only some actions take.
_FLAGS = {
    "keep": ["gc"],
    "drop": ["gc"],
    "cache": ["import"],
    "model": ["import", "preview"],
    **{name: ["preview"] for name in ("output", "samples", "manifest", "device")},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    summaries = " ".join(f"{name}: {action.__doc__}" for name, action in _ACTIONS.items())
    parser.add_argument("action", choices=_ACTIONS, metavar="{" + ",".join(_ACTIONS) + "}", help=summaries)
    parser.add_argument(
        "folder", metavar="DIR", help="The cache's folder or URL; for import, NeMo Automodel's."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    parser.add_argument("--keep", type=int, metavar="N", help="gc: drop all but the newest N manifests.")
    parser.add_argument("--drop", metavar="NAME,...", help="gc: drop these manifests or parts.")
    parser.add_argument("--dry-run", action="store_true", help="gc: say what would go, and remove nothing.")
    parser.add_argument("--cache", metavar="DIR", help="import: the cache to add to.")
    parser.add_argument("--model", metavar="M", help="import, preview: the model that made the latents.")
    parser.add_argument("--output", metavar="DIR", help="preview: where the pictures go.")
    parser.add_argument("--samples", type=int, metavar="N", help=f"preview: how many. Default: {_SAMPLES}.")
    parser.add_argument("--manifest", metavar="NAME", help="preview: the manifest. Default: the newest.")
    parser.add_argument("--device", metavar="TEXT", help="preview: where the VAE runs. Default: the GPU.")


def run(args: argparse.Namespace) -> None:
    for name in ("keep", "samples"):
        if (value := getattr(args, name)) is not None and value < 1:
            raise SettingsError(f"--{name} must be at least 1, not {value}.")
    if args.dry_run and args.action != "gc":
        raise SettingsError(f"--dry-run is for gc, not for {args.action}.")
    unused = [name for name, actions in _FLAGS.items() if args.action not in actions and getattr(args, name)]
    warn_of_no_effect(unused, f"on {args.action}")
    result = _ACTIONS[args.action](args)
    if args.json:
        print_json(result)
    if result.get("damaged"):
        raise ReelfeedError(
            "The cache is damaged. Run the `encode` or `train` that made it again, which redoes only that "
            "part. If a manifest is still named then, remove it with `reelfeed cache gc --drop NAME`."
        )


def _info(args: argparse.Namespace) -> dict[str, Any]:
    """List its manifests and parts."""
    result = upkeep.summarize(args.folder)
    if not args.json:
        shards = count_of(result["num_shards"], "shard")
        print_on_rank0(f"Format version {result['version']}: {size_of(result['num_bytes'])} in {shards}.")
        if damaged := result["damaged_manifests"] + result["damaged_shards"]:
            print_on_rank0(f"Known to be damaged: {', '.join(damaged)}")
        rows = [
            [m["name"], m["created"], m["family"] or m["provenance"]["encoder"], f"{m['num_samples']:,}"]
            for m in result["manifests"]
        ]
        print_table(["manifest", "created", "family", "samples"], rows)
        for job in result["parts"]:
            done = job["num_parts"] - len(job["missing"])
            text = f"Parts {job['name']}: {done:,} of {job['num_parts']:,} are finished."
            if job["missing"]:
                text += f" These are not: {as_ranges(job['missing'], None)}."
            if job["with_failures"]:
                text += f" These left out files that failed: {as_ranges(job['with_failures'], None)}."
            print_on_rank0(text + " They are not joined yet." * job["awaits_join"])
    return result


def _verify(args: argparse.Namespace) -> dict[str, Any]:
    """Check every byte, and add the checksums that an earlier release left out."""
    result = upkeep.verify(args.folder)
    if not args.json:
        verdict = "." if result["damaged"] else ": all is sound."
        print_on_rank0(f"Checked {count_of(result['shards_checked'], 'shard')}{verdict}")
        print_reasons("Damaged", pa.Table.from_pylist(result["damaged"]))
    return result


def _gc(args: argparse.Namespace) -> dict[str, Any]:
    """Remove what no manifest uses."""
    result = upkeep.collect_garbage(
        args.folder, args.keep, args.drop.split(",") if args.drop else [], args.dry_run
    )
    if not args.json:
        manifests = count_of(len(result["manifests_removed"]), "manifest")
        shards = f"{count_of(result['shards_removed'], 'shard')} ({size_of(result['bytes_freed'])})"
        print_on_rank0(f"{'Would remove' if args.dry_run else 'Removed'} {manifests} and {shards}.")
        for name in result.get("parts_kept", ()):
            print_on_rank0(f"The parts {name} keep their shards. To give them up, pass --drop {name}.")
        if result["writer_running"]:
            print_on_rank0(
                "A run is writing to this cache and may need any shard. Try again when it has ended."
            )
    return result


def _import(args: argparse.Namespace) -> dict[str, Any]:
    """Copy a NeMo Automodel cache into --cache."""
    if args.cache is None:
        raise SettingsError("import needs --cache DIR, the cache to add to.")
    from reelfeed.compat.nemo.cache import import_cache

    cache = import_cache(args.folder, args.cache, args.model or None)
    if not args.json:
        print_reasons("Left out", pa.Table.from_pylist(cache.failed))
        print_on_rank0(
            f"Imported {count_of(len(cache), 'sample')} as manifest {cache.name} in {cache.location}"
        )
    return {"num_samples": len(cache), "manifest": cache.name, "failed": cache.failed}


def _preview(args: argparse.Namespace) -> dict[str, Any]:
    """Decode latents to pictures in --output."""
    if args.output is None:
        raise SettingsError("preview needs --output DIR, where the pictures go.")
    cache = Cache(args.folder, args.manifest, partial=True)
    from reelfeed.cache.preview import write_previews

    pictures = []
    for picture in write_previews(
        cache, args.model, args.output, args.samples or _SAMPLES, choose_device(args.device)
    ):
        pictures.append(picture)
        if not args.json:
            print_on_rank0(f"{picture['picture']}: {picture['path']}")
    return {"pictures": pictures}


_ACTIONS = {"info": _info, "verify": _verify, "gc": _gc, "import": _import, "preview": _preview}
