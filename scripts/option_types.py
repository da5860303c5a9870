"""Prints src/reelfeed/_options.pyi: the keyword options of the public calls, for editors and mypy."""

import inspect
import re

import reelfeed as rf

CALLS = {
    "ScanOptions": rf.scan,
    "PlanOptions": rf.plan,
    "EncodeOptions": rf.encode,
    "LoaderOptions": rf.Loader.__init__,
    "TrainOptions": rf.train,
    "SampleOptions": rf.sample,
}
HEAD = """# `make generated` writes this file from the settings classes.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from os import PathLike
from typing import Literal, Optional, TypedDict, Union
"""


def spell(annotation):
    return re.sub(r"\b(typing|os|collections\.abc)\.", "", inspect.formatannotation(annotation)).replace(
        "NoneType", "None"
    )


def stub():
    lines = [HEAD]
    for name, call in CALLS.items():
        parameters = inspect.signature(call).parameters
        lines.append(f"class {name}(TypedDict, total=False):")
        lines += [f"    {option}: {spell(parameters[option].annotation)}" for option in call.option_names]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(stub(), end="")
