"""Stand-ins for missing captions, regularisation images, and variants of tags."""

import collections

import pytest

from support.datasets import read, usable, write

TAGS = "one, two, three,four, five, six"


def captions_of(folder, text, **options):
    write(folder, {"a.jpg": "", "a.txt": text})
    return usable(read(folder, **options))["a.jpg"]


@pytest.mark.parametrize(
    ("options", "without", "written"),
    [
        ({}, "IMG 0001", "[trigger] sits"),
        ({"trigger": "zq"}, "zq", "zq sits"),
        ({"trigger": "zq", "default_caption": "a woman"}, "zq a woman", "zq sits"),
        ({"trigger": "zq", "default_caption": "photo of [trigger]"}, "photo of zq", "zq sits"),
        ({"trigger": "zq", "default_caption": "a woman", "regularization": True}, "a woman", "sits"),
        ({"trigger": "zq", "default_caption": "zq, a zq zqa", "regularization": True}, "a zqa", "sits"),
        ({"trigger": "zq", "caption_prefix": "art", "regularization": True}, "IMG 0001", "sits"),
    ],
)
def test_what_stands_in_for_a_caption(tmp_path, options, without, written):
    write(tmp_path, {"IMG_0001.jpg": "", "b.jpg": "", "b.txt": "[trigger] sits"})
    assert usable(read(tmp_path, **options)) == {"IMG_0001.jpg": [without], "b.jpg": [written]}


def test_a_default_caption_leaves_kohyas_class_alone(tmp_path):
    write(tmp_path, {"img/1_a/a.jpg": "", "reg/1_man/r.jpg": ""})
    found = usable(read(tmp_path, trigger="zq", default_caption="a photo"))
    assert found == {"img/1_a/a.jpg": ["zq a photo"], "reg/1_man/r.jpg": ["man"]}


def test_shuffled_tags_keep_the_first_and_the_trigger(tmp_path):
    text = "one, two, three, a zq, five, six"
    written, *variants = captions_of(
        tmp_path, text, trigger="zq", shuffle_tags=True, keep_tags=1, tag_variants=64
    )
    assert written == text and len(variants) == 63
    lists = [each.split(", ") for each in variants]
    assert all(sorted(tags) == sorted(text.split(", ")) for tags in lists)
    assert {(tags[0], tags[3]) for tags in lists} == {("one", "a zq")}
    assert {tags[1] for tags in lists} == {"two", "three", "five", "six"}


def test_tags_are_dropped_at_their_rate_and_the_trigger_goes_first(tmp_path):
    variants = captions_of(tmp_path, TAGS, trigger="zq", tag_dropout=0.25, keep_tags=1, tag_variants=64)[1:]
    assert all(each.startswith("zq one") for each in variants)
    counts = collections.Counter(tag for each in variants for tag in each.split(", ")[1:])
    assert len(counts) == 5 and sum(counts.values()) / (5 * 63) == pytest.approx(0.75, abs=0.08)
    assert set(captions_of(tmp_path, TAGS, trigger="zq", tag_dropout=1)[1:]) == {"zq"}


def test_variants_depend_on_the_caption_alone(tmp_path):
    alone = captions_of(tmp_path, TAGS, shuffle_tags=True, tag_dropout=0.2)
    write(tmp_path, {"0.jpg": "", "0.txt": "x, y", "1.jpg": "", "1.txt": ",", "notes.pdf": ""})
    assert captions_of(tmp_path, TAGS, shuffle_tags=True, tag_dropout=0.2) == alone
    assert len(set(alone)) == 8


def test_tag_options_that_do_nothing_are_named(tmp_path):
    write(tmp_path, {"a.jpg": ""})
    assert "`keep_tags`" in read(tmp_path, keep_tags=1).warnings[0]
    assert not read(tmp_path, keep_tags=1, shuffle_tags=True).warnings


def test_kohyas_keys_hold_for_their_own_subset(tmp_path):
    subset = '[[datasets.subsets]]\nimage_dir = "{}"\n'.format
    keys = "shuffle_caption = true\nkeep_tokens = 2\ncaption_tag_dropout_rate = 0.3\n"
    files = {f"{name}/a.{kind}": TAGS for name in "ab" for kind in ("jpg", "txt")}
    write(tmp_path, files | {"d.toml": f"[[datasets]]\n{subset('a')}{keys}{subset('b')}"})
    same = usable(read(tmp_path / "a", shuffle_tags=True, keep_tags=2, tag_dropout=0.3))["a.jpg"]
    listing = read(tmp_path / "d.toml")
    assert usable(listing) == {"a/a.jpg": same, "b/a.jpg": [TAGS]} and not listing.warnings
    assert usable(read(tmp_path / "d.toml", shuffle_tags=False, tag_dropout=0))["a/a.jpg"] == [TAGS]
