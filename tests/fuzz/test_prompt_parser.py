"""Any line of a prompt file gives a sample that the model can make, or a clear error."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reelfeed as rf
from reelfeed.generation.prompts import parse_line
from reelfeed.generation.settings import SampleSettings

MODELS = [rf.families.load(name) for name in ("wan2.1-t2v", "mochi-1", "flux-dev")]
VALUES = st.integers(-5, 9000).map(str) | st.floats().map(str) | st.text(max_size=6) | st.just("9" * 5000)
OPTIONS = st.tuples(st.sampled_from([*"whfdslgniWx", "fs", "-", ""]), VALUES).map(" --{0[0]} {0[1]}".format)


@pytest.fixture(scope="module")
def settings():
    return SampleSettings(prompt_file="prompts.txt")


@given(words=st.text(max_size=12), options=st.lists(OPTIONS, max_size=4), model=st.sampled_from(MODELS))
def test_a_line_is_read_or_refused(settings, words, options, model):
    line = words + "".join(options)
    try:
        (text, own, _), _ = parse_line(line, model, settings)
    except rf.SettingsError:
        assert "--" in line
        return
    assert line.strip().startswith(text)
    assert "--" in line or text == line.strip()
    model.spec.check_size(own.sample_frames, own.sample_height, own.sample_width)
