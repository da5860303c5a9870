import gc
import os

import pytest

# Tests use no model hub, no cloud account and no usage reports, and share two cores.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="disabled",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["REELFEED_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def quick_collections():
    """reelfeed collects garbage whenever it frees a model, which would walk all of torch every time."""
    gc.collect()
    gc.freeze()
