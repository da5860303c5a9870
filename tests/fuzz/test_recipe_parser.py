"""Any recipe gives settings or a clear error, quickly."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reelfeed.cli import sweep, train
from reelfeed.cli.flags import Parser
from reelfeed.cli.recipes import read_texts
from reelfeed.errors import SettingsError
from reelfeed.tools.sweep import expand
from reelfeed.training.options import RESUME_RULES, Options

PIECES = [
    *"[]{},:?-#|>'\"%\t\n",
    *("&a ", "*a", "&b ", "*b", "!!int ", "! ", "<<: ", "\n  ", "\n    ", "\n  - ", ": ", ", ", "\n---\n"),
    *(
        "~",
        "true",
        "0",
        "1",
        "-1",
        "0.5",
        "1e-4",
        "inf",
        "nan",
        "1e999",
        "9" * 30,
        "9" * 5000,
        "auto",
        "full",
    ),
    *(r'"\0"', r'"\ud800"', r'"\UFFFFFFFF"', r'"\e[2J"', "%YAML 1.", "\ufeff", "\x85", "[" * 3000),
]
KEYS = st.sampled_from([*RESUME_RULES, "data", "model", "axes", "processes", "dry_run", "*a ", "? "])
VALUES = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)
LINES = st.tuples(st.sampled_from(["", "", "", "axes:\n  "]), KEYS, st.just(": "), VALUES).map("".join)
RECIPES = st.lists(LINES | VALUES, max_size=4).map(lambda lines: "\n".join(lines).encode()) | st.binary()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes") / "recipe.yaml"


@pytest.fixture(scope="module")
def parser():
    train.add_flags(parser := Parser())
    return parser


@given(content=RECIPES)
def test_a_recipe_is_read_or_refused(path, parser, content):
    path.write_bytes(content)
    began = time.process_time()
    try:
        if "axes" in (texts := read_texts(str(path))):
            base, axes = sweep._read_sweep(str(path))
            assert expand(sweep._of_a_run(base), axes, {"data": "synthetic:", "model": "sdxl"}, 0)
        else:
            values = parser.convert(str(path), texts)
            Options.of({name: value for name, value in values.items() if name in RESUME_RULES})
    except SettingsError as error:
        assert "\x1b" not in str(error)
        assert str(error).encode()
    assert time.process_time() - began < 2
