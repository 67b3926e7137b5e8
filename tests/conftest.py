import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.buckets"]

_SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=300, **_SEEDED)
settings.register_profile("long", max_examples=10_000, **_SEEDED)
settings.load_profile("quick")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.tk"


@pytest.fixture(params=[{}, {"max_file_size": "16 KiB"}], ids=["file", "folder"])
def layout(request):
    """The options of a save, for each of the two shapes that a checkpoint has on disk."""
    return request.param


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"
