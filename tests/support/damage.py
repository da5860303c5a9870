"""Seeded damage to the files of a folder, and the remedies that errors give for it."""

import contextlib
import io
import os
import re
import shutil
from pathlib import Path

from reelfeed.cli import main

# DAMAGE_CASES=5000 runs the two property tests for that many cases in all.
NUM_CASES = int(os.environ.get("DAMAGE_CASES", 200))


def damage(folder, random):
    """Harms one to three files, and returns what it did to each."""
    done = []
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
        path, kind = random.choice(files), random.choice(list(_HARMS))
        _HARMS[kind](path, files, random)
        done.append(f"{kind} {path.relative_to(folder)}")
    return done


def follow_remedy(error, folder):
    """Does what the message says, short of the last step of encoding or training again."""
    message = str(error)
    assert str(folder) in message, f"This names no file: {message}"
    if found := re.search(r"`reelfeed cache verify (\S+)`", message):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
            main(["cache", "verify", found[1]])
        if "delete it" in said.getvalue():
            follow_remedy(said.getvalue(), folder)
    elif found := re.search(
        r"(\S+) (is damaged: .* Remove that folder|has format version .* delete it)", message
    ):
        (shutil.rmtree if Path(found[1]).is_dir() else os.remove)(found[1])
    else:
        raise AssertionError(f"This gives no remedy: {message}")


def _span(data, random):
    """Half of them lie in the first bytes, where headers are."""
    start = random.randrange(min(len(data), random.choice([400, len(data)])))
    return slice(start, min(len(data), start + random.choice([1, 8, 100, len(data) // 2 + 1])))


def _changing(change):
    def harm(path, files, random):
        data = bytearray(path.read_bytes())
        change(data, _span(data, random), random)
        path.write_bytes(data)

    return harm


def _flip(data, span, random):
    data[span.start] ^= 1 << random.randrange(8)


def _change_digit(data, span, random):
    """Text stays valid under this, so only a checksum can tell."""
    if digits := [found.start() for found in re.finditer(rb"\d", data[:20_000])]:
        data[random.choice(digits)] = random.choice(b"0123456789")


def _zero(data, span, random):
    data[span] = bytes(span.stop - span.start)


def _swap_bytes(data, span, random):
    size = span.stop - span.start
    start = random.randrange(len(data) - size + 1)
    data[span], data[start : start + size] = data[start : start + size], data[span]


def _swap_files(path, files, random):
    alike = [other for other in files if other.suffix == path.suffix]
    other, content = random.choice(random.choice([alike, files])), path.read_bytes()
    path.write_bytes(other.read_bytes())
    other.write_bytes(content)


_HARMS = {
    "flip a bit of": _changing(_flip),
    "change a digit of": _changing(_change_digit),
    "zero bytes of": _changing(_zero),
    "swap bytes of": _changing(_swap_bytes),
    "remove bytes of": _changing(lambda data, span, random: data.__delitem__(span)),
    "truncate": _changing(lambda data, span, random: data.__delitem__(slice(span.start, None))),
    "swap with another": _swap_files,
    "remove": lambda path, files, random: path.unlink(),
}
