import pandas as pd
import pytest

from iwfit_hf.data.synthetic import write_sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A few hundred rows of each synthetic domain."""
    return [pd.read_csv(path)[:300] for path in write_sample(tmp_path_factory.mktemp("sample"))]


@pytest.fixture(autouse=True)
def files(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, target = sample
    source.to_csv("source.csv", index=False)
    (tmp_path / "target").mkdir()
    for name, rows in [("train", target[:200]), ("validation", target[200:240]), ("test", target[240:])]:
        rows.to_csv(f"target/{name}.csv", index=False)
