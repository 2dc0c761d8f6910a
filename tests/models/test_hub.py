import os
import shutil

import pytest

from baton.errors import StartError
from baton.models import hub


def test_a_download_removes_only_the_partial_files_that_nobody_writes_to(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: None)
    (blobs := tmp_path / "blobs").mkdir()
    for name in ("old.incomplete", "growing.incomplete", "old"):
        (blobs / name).touch()
        if name.startswith("old"):
            os.utime(blobs / name, (0, 0))
    hub.Source(tmp_path / "snapshots/commit/en/voice", "a/b", "commit", {"en/voice/x": 1}, "en/voice/").download()
    assert {file.name for file in blobs.iterdir()} == {"growing.incomplete", "old"}


def test_a_download_that_the_disk_cannot_hold_is_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "hf_hub_download", pytest.fail)
    free, folder = shutil.disk_usage(tmp_path).free, tmp_path / "snapshots" / "commit"
    folder.mkdir(parents=True)
    with pytest.raises(StartError, match="set HF_HOME"):
        hub.Source(folder, "a/b", "commit", {"weights": 2 * free}).download()
    each = hub.Source(folder, "a/b", "commit", {"weights": 2 * free // 3})
    hub.check_disk([each])
    with pytest.raises(StartError, match="set HF_HOME"):
        hub.check_disk([each, each])
