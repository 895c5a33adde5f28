"""Rows that are tokenised together come out as each would alone."""

import tarfile

import pytest

from tests.builder.running import contents
from tests.making import build, run_build, write_parquet
from wds_load.format.tar import BLOCK, make_member
from wds_load.layout.vocabulary import Vocabulary

ROWS = [{"question": f"What is {n % 7}?", "answer": "é<think> " * (1 + n)} for n in range(150)]


def test_a_batch_takes_one_call_of_the_tokenizer_and_changes_no_byte(tmp_path, monkeypatch):
    calls = []
    encode_batch = Vocabulary.encode_batch

    def counted(vocabulary, requests, threads=True):
        calls.append(len(requests))
        return encode_batch(vocabulary, requests, threads)

    monkeypatch.setattr(Vocabulary, "encode_batch", counted)
    source = write_parquet(tmp_path / "rows.parquet", ROWS, 150)
    together = contents(build(source, tmp_path / "together"))
    assert sorted(calls) == [22, 64, 64]
    calls.clear()
    monkeypatch.setattr("wds_build.run.worker.MAX_BATCH_ROWS", 1)
    assert contents(build(source, tmp_path / "alone")) == together
    assert calls == [1] * len(ROWS)


def test_the_first_bad_row_is_named_though_a_later_one_fails_sooner(tmp_path, capsys):
    rows = [ROWS[0], ROWS[-1], {"question": "", "answer": ""}]
    source = write_parquet(tmp_path / "rows.parquet", rows, 3)
    assert run_build(source, tmp_path / "out", "--max-sequence-length", "200") == 1
    assert "row 1: the sample is too long" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 1, 511, 512, 1 << 21])
@pytest.mark.parametrize("name", ["0" * 24, "f" * 24, "é"])
def test_a_member_s_header_is_the_one_that_tarfile_writes(name, size):
    info = tarfile.TarInfo(f"{name}.msg")
    info.size = size
    assert make_member(name, bytes(size))[:BLOCK] == info.tobuf(tarfile.USTAR_FORMAT)
