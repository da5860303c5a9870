"""The dataset formats, one in each file. To add a format, put a new file here; nothing else lists them.

This is a complete format, for a folder whose `captions.psv` has lines such as `cat.jpg|a sleeping cat`:

    from reelfeed.datasets import BadFile, Contents, RawDataset

    NAME = "pipes"
    SUMMARY = "a captions.psv with lines of 'file|caption'"
    ORDER = 55
    OPTIONS = ()


    def recognise(dataset: RawDataset) -> bool:
        return dataset.is_folder and "captions.psv" in dataset.top.files


    def read(dataset: RawDataset) -> Contents:
        locations, captions = [], []
        for line in dataset.read_text(dataset.locate("captions.psv")).strip().splitlines():
            name, bar, caption = line.partition("|")
            if not bar:
                raise BadFile(f"captions.psv has the line {line!r}. Write it as file|caption.")
            locations.append(dataset.locate(name))
            captions.append(caption)
        return Contents(dataset.records(locations, captions=captions))

A format's file defines these six names:

- `NAME` is what users pass as `layout`, and `SUMMARY` describes the format in that option's help.
- `ORDER` is its place in the queue. Formats are asked from the lowest number up, and the first that
  recognises a dataset reads it. Stay below 100 to come before the general formats, which take any table
  (100), tar files (110), class folders (120) and at last any folder (1000).
- `OPTIONS` names those that it honours of `split`, `path_column`, `caption_column`,
  `frame_folders` and `trust_table`, whose values are in `dataset.settings`. Any other of these is refused.
  Call `dataset.honour` for an option once it has something to act on, or the user is told that it had none.
- `recognise` says whether a dataset is in this format. It should be quick, as it is asked about every one.
- `read` returns one record for each image or video, and opens none of them. It raises `BadFile` if the
  whole dataset cannot be read. To skip one file, give its record a `reason` that names the remedy.

`RECORD_SCHEMA` in `records.py` lists the columns of a record, such as `label`, `repeats` and `start_seconds`.
Any other column that you give reaches `Catalog.table` as it is. Afterwards reelfeed probes the media, reports
those that are missing, lists the files that were not used, and applies `trigger`, `caption_prefix`,
`masks`, `subset_file`, `exclude`, `where`, `columns` and `control`. A format that knows its media already
may give the columns of `catalog.probing.PROBE_SCHEMA` too, and a record that has a `kind` is then not probed.

Larger formats can build on `sidecars.read_sidecars`, for caption files beside the media, and on
`columns.TableReader`, for tables. If you read through `tables.read_table`, `dataset.read_json` or
`toml_config.read_sections`, the columns and keys that you never take are named in a warning.
"""
