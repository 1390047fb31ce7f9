import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def expected(_own_working_folder, request):
    with tarfile.open(Path(__file__).with_name(getattr(request.module, "ARCHIVE", "first-release.tar.xz"))) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("expected.json").read_text())
