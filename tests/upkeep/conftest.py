import pytest

from cluster.conftest import bucket, s3  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def anywhere(request, monkeypatch):
    """Runs a test with the default store in a folder, and on S3."""
    if request.param == "s3":
        monkeypatch.setenv("SPANVET_STORE", request.getfixturevalue("bucket"))
