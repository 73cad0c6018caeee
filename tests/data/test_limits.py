"""The limits hold for an input as a whole, however it is stored."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iwfit_hf import load_text_dataset
from iwfit_hf.data import grids, labels, options

from tests.data.test_files import SAVED, table


@pytest.fixture
def small_allowance(monkeypatch):
    monkeypatch.setattr(options, "MIN_BUDGET_BYTES", 2**22)


def test_compressed_parts_share_one_allowance(small_allowance, tmp_path):
    for part in range(3):
        (tmp_path / f"train-{part}.csv.gz").write_bytes(gzip.compress(table([("word " * 20_000, 1)] * 20).encode()))
    assert len(load_text_dataset(tmp_path / "train-0.csv.gz")["train"]) == 20
    with pytest.raises(ValueError, match=r"train-2.csv.gz.* over 4 MiB unpacked"):
        load_text_dataset(tmp_path)


def test_workbooks_share_one_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(grids, "MAX_WORKBOOK_BYTES", 30_000)
    for part in range(3):
        (tmp_path / f"train-{part}.xlsx").write_bytes(SAVED["book.xlsx"])
    assert len(load_text_dataset(tmp_path / "train-0.xlsx")["train"]) == 6
    with pytest.raises(ValueError, match="of unpacked workbooks"):
        load_text_dataset(tmp_path)


def test_parquet_is_refused_before_its_repeats_fill_the_memory(small_allowance, tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 5000, ["word " * 20_000])  # 500 MB when written out
    pq.write_table(pa.table({"text": texts, "label": [1] * 5000}), tmp_path / "a.parquet", store_schema=False)
    before = pa.total_allocated_bytes()
    with pytest.raises(ValueError, match="over 4 MiB in memory") as refusal:
        load_text_dataset(tmp_path / "a.parquet")
    assert refusal.traceback  # which still holds whatever was read
    assert pa.total_allocated_bytes() - before < 4 * options.MIN_BUDGET_BYTES


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("what", ["columns", "classes"])
def test_columns_and_classes_are_counted_over_all_files(what, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(labels if what == "classes" else options, f"MAX_{what.upper()}", 10)
    for part in range(parts):
        own = [f"x{n}" for n in range(part, 12, parts)]
        more = {name: [1] * len(own) for name in own} if what == "columns" else {}
        pq.write_table(pa.table({"text": own, "label": own} | more), tmp_path / f"train-{part}.parquet")
    with pytest.raises(ValueError, match=f"10 {what}"):
        load_text_dataset(tmp_path)
