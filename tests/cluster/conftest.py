import os
import uuid

import pytest

from cluster.seaweedfs import READER, running


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with running(tmp_path_factory.mktemp("seaweedfs")) as variables:
        yield variables


@pytest.fixture
def bucket(s3, monkeypatch, tmp_path):
    """The address for a new store, with the variables set that lead to it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {**s3, "XDG_CACHE_HOME": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))
    return f"s3://traces/stores/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def become_reader(monkeypatch):
    def become():
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER[0])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", READER[1])

    return become
