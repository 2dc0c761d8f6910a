import pytest

from tests.support.pipelines import saved


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder that a miniature's `save_pretrained` has written."""
    root = tmp_path_factory.mktemp("pipelines")
    return lambda build: (
        root / build.__name__ if (root / build.__name__).exists() else saved(build, root / build.__name__)
    )
