"""Only a decoder's own error blames a file. Any other fault stops the run, and is not remembered."""

import errno
import io
import itertools
import subprocess
import sys

import pillow_heif
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed import storage
from reelfeed.cli import main
from reelfeed.media import verify
from support.footage import plan_of, write_folder
from support.media import make_frame, write_image, write_video


def assert_stops(words, function, *arguments, **options):
    with pytest.raises(rf.ReelfeedError, match=words) as caught:
        function(*arguments, **options)
    assert not isinstance(caught.value, rf.MediaError | rf.NoSamplesError)


@pytest.fixture
def break_workers(tmp_path, monkeypatch):
    """Puts a module first on the path of the worker processes."""

    def install(module, source):
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken" / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "broken")
        return tmp_path / "broken" / f"{module}.py"

    return install


@pytest.mark.parametrize(
    ("module", "source", "words"),
    [
        ("pillow_heif", "import a_library_that_is_missing", "installation is broken"),
        ("pillow_heif", "open('libheif.so.1')", "installation is broken"),
        ("pillow_heif", "import ctypes; ctypes.string_at(0)", "worker process cannot start"),
        ("numpy", "raise SystemExit", "worker process cannot start"),
        (
            "sitecustomize",
            "import reelfeed.media.video as v; v.Video.decode_all = lambda self: [][0]",
            "fault in",
        ),
    ],
)
def test_a_broken_installation_stops_a_scan_and_leaves_no_trace(
    tmp_path, break_workers, module, source, words
):
    write_video(tmp_path / "data/a.mp4", 3)
    pillow_heif.from_pillow(Image.fromarray(make_frame(0))).save(tmp_path / "data/b.heic")
    broken = break_workers(module, source)
    assert_stops(words, rf.scan, tmp_path / "data", verify=True, scan_workers=1)
    broken.unlink()
    assert len(rf.scan(tmp_path / "data", verify=True, scan_workers=1).skipped) == 0


def test_every_stage_stops(tmp_path, break_workers, capsys):
    data = write_folder(tmp_path / "data", 1, 1)
    plan = plan_of(data)
    break_workers("av", "raise RuntimeError('built for another NumPy')")
    assert_stops("another NumPy", rf.encode, plan, tmp_path / "cache")
    assert_stops("another NumPy", list, rf.Loader(plan, decode_processes=1))
    for command, flag in (("proxy", "--output"), ("plan", "--report")):
        sizes = ["--resolution", "32", "--frames", "1,5"] * (command == "plan")
        assert main([command, str(data), flag, str(tmp_path / f"{command}.html"), *sizes]) == 1
        assert "installation is broken" in capsys.readouterr().err


def test_a_worker_that_cannot_be_launched(tmp_path, monkeypatch):
    write_image(tmp_path / "a.png")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "removed-python"))
    assert_stops("worker process cannot start", rf.scan, tmp_path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.jpg", "a.png", "a.tiff", "a.gif"])
@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.EIO, "Input/output error"), "Check its disk"),
        (OSError(errno.EMFILE, "Too many open files"), "ulimit"),
        (MemoryError(), "out of memory"),
        (rf.errors.StorageError("The store is down."), "store is down"),
    ],
)
def test_a_fault_of_the_machine_at_any_read(tmp_path, monkeypatch, name, error, words):
    path = (write_video if name in ("a.mp4", "a.mkv", "a.ts") else write_image)(tmp_path / name)
    failing, numbers = -1, itertools.count()

    class FailsOnce(io.BytesIO):
        def read(self, *arguments):
            if next(numbers) == failing:
                raise error
            return super().read(*arguments)

    monkeypatch.setattr(storage, "open_file", lambda location: FailsOnce(path.read_bytes()))
    verify(path)
    for failing in range(next(numbers)):  # noqa: B007
        numbers = itertools.count()
        assert_stops(words, verify, path)


def test_a_caption_is_not_blamed_for_a_lack_of_descriptors(tmp_path, monkeypatch):
    def fail(location):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(storage.files, "_open_local", fail)
    assert_stops("ulimit", rf.scan, write_folder(tmp_path, 0, 1))


def test_a_real_lack_of_memory(tmp_path):
    paths = [
        write_video(
            tmp_path / "a.mp4",
            frames=[make_frame(0).repeat(60, 0).repeat(60, 1)],
            options={"preset": "ultrafast"},
        )
    ]
    for name in ("a.png", "a.jpg", "a.webp"):
        Image.new("RGB", (3000, 3000)).save(tmp_path / name, progressive=True, compress_level=1, method=0)
        paths.append(tmp_path / name)
    script = """
import psutil, resource, sys
import reelfeed as rf, reelfeed.media.video, reelfeed.media.animation
import PIL.WebPImagePlugin, PIL.JpegImagePlugin
cap = psutil.Process().memory_info().vms + 8 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        rf.read_image(path, 8, 8)
    except rf.ReelfeedError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).splitlines()
    assert ["machine is out of memory" in line for line in lines] == [True] * len(paths), lines
