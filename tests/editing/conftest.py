import pytest

import reelfeed as rf
from support.edits import ENCODE, MODEL, PLAN, write_edits
from support.planner import save_planner


@pytest.fixture(scope="session")
def planner(tmp_path_factory):
    return save_planner(tmp_path_factory.mktemp("planner"))


@pytest.fixture(scope="session")
def edit_plan(tmp_path_factory):
    data = write_edits(tmp_path_factory.mktemp("edits"))
    return rf.plan(rf.scan(data, scan_workers=1), MODEL, **PLAN)


@pytest.fixture(scope="session")
def edit_cache(edit_plan, planner, tmp_path_factory):
    return rf.encode(edit_plan, tmp_path_factory.mktemp("cache"), planner=planner, **ENCODE)
