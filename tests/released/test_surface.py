"""A program written against a release keeps working, and nothing becomes public by accident."""

from support.released import GOLDEN
from support.surface import public_surface

LISTED = set((GOLDEN / "public-surface.txt").read_text().splitlines())


def test_nothing_public_is_gone_or_changed():
    assert sorted(LISTED - set(public_surface())) == [], "Programs rely on these. Put them back."


def test_everything_public_is_listed():
    assert sorted(set(public_surface()) - LISTED) == [], (
        "If these are to stay for ever, run `make generated`."
    )
