import dataclasses
import re
import sys
import textwrap

import pytest

import reelfeed as rf
from reelfeed.compat import formats as compat_formats
from reelfeed.datasets import ScanSettings, formats, registry
from reelfeed.errors import ReelfeedError, SettingsError
from support.datasets import read, skipped, usable, write
from support.media import write_image

EXAMPLE = textwrap.dedent(re.search(r"\n(    from .*?)\n\n(?=\S)", formats.__doc__, re.DOTALL)[1])


@pytest.fixture(params=[formats, compat_formats], ids=["datasets", "compat"])
def add_format(request, tmp_path_factory, monkeypatch):
    package, folder = request.param, tmp_path_factory.mktemp("formats")

    def add(text):
        (folder / "added.py").write_text(text)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        registry.find_formats.cache_clear()

    yield add
    sys.modules.pop(f"{package.__name__}.added", None)
    registry.find_formats.cache_clear()


def test_one_file_adds_a_format_with_its_choice_help_and_checks(tmp_path, add_format):
    write(tmp_path, {"a.jpg": "", "b.jpg": "", "captions.psv": "a.jpg|a cat\n"})
    with pytest.raises(SettingsError, match=r"`layout` cannot be 'pipes'.*kohya"):
        read(tmp_path, layout="pipes")
    add_format(EXAMPLE)

    listing = read(tmp_path, caption_prefix="ohwx")
    assert (listing.layout, usable(listing)) == ("pipes", {"a.jpg": ["ohwx a cat"]})
    assert skipped(listing).keys() == {"b.jpg"}
    assert usable(read(tmp_path, layout="pipes")) == {"a.jpg": ["a cat"]}
    metadata = dataclasses.fields(ScanSettings)[0].metadata
    assert "pipes" in metadata["choices"]()
    assert "pipes, a captions.psv" in metadata["help"]
    with pytest.raises(SettingsError, match="`split` has no meaning in this dataset's format, pipes"):
        read(tmp_path, split="train")


def test_a_formats_own_columns_reach_the_catalog(tmp_path, add_format):
    add_format(EXAMPLE.replace("captions=captions", "captions=captions, score=[0.5]"))
    write_image(write(tmp_path, {"captions.psv": "a.png|a cat", "notes.pdf": ""}) / "a.png")
    assert rf.scan(tmp_path).table["score"].to_pylist() == [0.5, None]


def test_a_file_that_recognise_only_looked_at_is_still_listed(tmp_path, add_format):
    add_format(
        EXAMPLE.replace('"captions.psv" in dataset.top.files', 'dataset.read_text(dataset.locate("x.md"))')
    )
    assert skipped(read(write(tmp_path, ["a.jpg", "x.md"]))).keys() == {"x.md"}


@pytest.mark.parametrize(
    ("old", "new", "message"), [("ORDER", "RANK", "lacks ORDER"), ('"pipes"', '"kohya"', "named 'kohya'")]
)
def test_a_faulty_format_is_named(add_format, old, new, message):
    add_format(EXAMPLE.replace(old, new))
    with pytest.raises(ReelfeedError, match=message):
        registry.find_formats()
