import os
from pathlib import Path

import pytest

SHARED_DATA = Path(os.environ.get("REFSEG_FAST_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED_DATA / "refer").is_dir():
        pytest.skip("no RefCOCO sample: set REFSEG_FAST_TEST_DATA to a folder that holds refer/")
    return SHARED_DATA
