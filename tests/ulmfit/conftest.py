from tests.jobs.conftest import files, sample  # noqa: F401
