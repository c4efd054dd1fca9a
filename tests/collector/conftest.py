import pytest

from collector.kit import RECORDINGS, read_requests


@pytest.fixture(scope="session")
def recordings(shared):
    """The requests that real agent libraries sent."""
    return [sent for folder in RECORDINGS for sent in read_requests(folder)]
