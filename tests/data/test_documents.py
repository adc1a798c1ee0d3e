import bz2
import codecs
import gzip
import io
import json
import lzma
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from moe.data.reading import records, text
from moe.errors import UserError
from tests.data.corpora import DOCUMENTS, JOINED, LINES, tokens, write

RAW = LINES.encode()
RECORDS = [{"text": each, "more": [1.5e3, None, {"text": "]"}]} for each in DOCUMENTS]


def parquet(values, name="text", kind=None):
    table = pyarrow.table({"id": range(len(values)), name: pyarrow.array(values, kind)})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def tar(content):
    member = tarfile.TarInfo("a.jsonl")
    member.size = len(content)
    return member.tobuf() + content.ljust(10240, b"\0")


SAVED = {
    "clean.jsonl": RAW,
    "Œuvres [1].JSONL": RAW.strip(),
    "windows.ndjson": codecs.BOM_UTF8 + RAW.replace(b"\n", b"\r\n\r\n  \r\n") + b"\x1a",
    "little.jsonl": LINES.encode("utf-16"),
    "big.jsonl": codecs.BOM_UTF16_BE + LINES.encode("utf-16-be"),
    "joined.jsonl": RAW.replace(b"\n", b"\n" + codecs.BOM_UTF8),
    "with-empty.jsonl": b'{"text": ""}\n' + RAW,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "no-suffix": RAW,
    "members.JSON.GZ": gzip.compress(RAW[:30]) + gzip.compress(RAW[30:]),
    "frames.jsonl.zst": zstandard.compress(RAW[:30]) + zstandard.compress(RAW[30:]),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstandard.compress(RAW),
    "long.jsonl.zst": b"\x28\xb5\x2f\xfd\0\xa8" + (8 * len(RAW) + 1).to_bytes(3, "little") + RAW,  # a window of 2 GB
    "packed.jsonl": gzip.compress(RAW),
    "wide.jsonl.xz": lzma.compress(LINES.encode("utf-32")),
    "unpacked.jsonl.gz": RAW,
    "table.PARQUET": parquet([*DOCUMENTS, ""]),
    "binary.parquet.gzip": parquet([each.encode() for each in DOCUMENTS]),
    "categories.parquet": parquet(DOCUMENTS, kind=pyarrow.dictionary(pyarrow.int32(), pyarrow.string())),
}
BROKEN = {
    "open.jsonl": (RAW + b'\n{"text": "a\n' + RAW, "line 5, column 1: broken JSON"),
    "brace.jsonl": (RAW + b'{"text": "a"\n' + RAW, "line 4, column 1: broken JSON"),
    "cut.jsonl": (RAW[:-5], "line 3, column 1: broken JSON"),
    "stray.jsonl": (RAW + b"oops\n", "line 4, column 1: expected a record.*'oops'"),
    "field.jsonl": (RAW + b'{"body": "a"}', "line 4, column 1: no field 'text'.*data.text_field.*body"),
    "null.jsonl": (RAW + b'{"text": null}', "line 4, column 1: 'text' is null"),
    "half.jsonl": (RAW + rb'{"text": "\ud83d"}', "line 4, column 1: .*surrogate"),
    "deep.jsonl": (b'{"a":' + b"[" * 50_000, "line 1, column 1: unreadable JSON"),
    "latin.jsonl": (RAW + b'{"text": "\xe9"}', "line 4: the byte 0xE9 is not UTF-8"),
    "cut.json": ('[{"text": "a"}, {"text": "b"}', "line 1, column 30: expected , or ].*end of the file"),
    "cut.txt": ("one\rtwo\ré".encode()[:-1], "line 3: the byte 0xC3 is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(RAW)[:-9], "damaged or cut short"),
    "cut.jsonl.zst": (zstandard.compress(RAW)[:-3], "damaged or cut short"),
    "junk.jsonl.zst": (zstandard.compress(RAW) + b"junk" * 9, "damaged or cut short"),
    "cut.parquet": (parquet(DOCUMENTS)[:-9], "cannot read it as Parquet"),
    "field.parquet": (parquet(DOCUMENTS, "body"), "no field 'text'.*body"),
    "null.parquet": (parquet([*DOCUMENTS, None]), "row 4: 'text' is null"),
    "latin.parquet": (parquet([b"a", b"\xe9"]), "row 2: byte 0 of 'text' is not UTF-8"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "table.csv": ("id,text\n1,words\n", "is a table"),
    "all.tar.gz": (gzip.compress(tar(RAW)), "is a tar archive"),
    "ids.dat": (bytes([7, 0, 9, 1] * 99), "a NUL character.*token ids"),
    "half.txt": ("é\n".encode("utf-16")[:-1], "truncated data"),
    "all.zip": (b"PK\x03\x04\x14\0\0\0" + RAW, "is a zip file"),
}


@pytest.fixture(params=[3, 1 << 18], ids=["in small blocks", "whole"])
def blocks(request, monkeypatch, tmp_path):
    monkeypatch.setattr(text, "_BLOCK", request.param)
    monkeypatch.setenv("MOE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", SAVED)
def test_how_records_were_saved_does_not_matter(tmp_path, blocks, name):
    assert tokens(write(tmp_path / name, SAVED[name])) == JOINED


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_place(tmp_path, blocks, name):
    content, words = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        tokens(write(tmp_path / name, content))
    assert not [file for file in tmp_path.glob("cache/*/*") if file.suffix != ".lock"]


def test_a_text_keeps_all_but_its_mark_and_line_endings(tmp_path, blocks):
    clean = '{"text": "é"}\n\n 😀 \n' * 9
    path = write(tmp_path / "a.txt.gz", gzip.compress(clean.replace("\n", "\r\n").encode("utf-16")))
    assert bytes(tokens(path)) == clean.encode()


def test_the_field_is_settable(tmp_path):
    assert tokens(write(tmp_path / "a.jsonl", LINES.replace("text", "body")), text_field="body") == JOINED
    assert tokens(write(tmp_path / "a.parquet", parquet(DOCUMENTS, "body")), text_field="body") == JOINED


def test_an_endless_record_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD", 10_000)
    source = iter([LINES + '{"text": "', *["x" * 100] * 1000])
    with pytest.raises(UserError, match="line 4, column 1: a record of more than 10,000"):
        list(records.read_json("a.jsonl", source, records.Fields([], "", dict)))
    assert len(list(source)) > 890


def test_a_text_that_begins_as_bzip2_does_is_still_text(tmp_path):
    content = b"BZh9 is how a bzip2 file begins."
    assert tokens(write(tmp_path / "plain.txt", content)) == list(content)
    assert tokens(write(tmp_path / "packed.txt.bz2", bz2.compress(content))) == list(content)
