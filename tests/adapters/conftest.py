from tests.pictures.conftest import import_cache  # noqa: F401 - a fixture.
