import gzip
import hashlib
import os
import tracemalloc

import pytest

from moe.data import cache, corpus, encoding
from moe.errors import UserError
from tests.data.corpora import JOINED, LINES, load, tokens, write
from tests.support import finish, start

# `moe prepare`, which says when it has written its first tokens, and then stalls.
STALLING = """
import sys, time
from moe.commands.main import main
from moe.data import corpus

def stalling(*arguments, encode=corpus.encode_files):
    yield from encode(*arguments)
    print("tokenizing", flush=True)
    time.sleep(float(sys.argv[1]))

corpus.encode_files = stalling
main(["prepare", "data.seq_len=2", *sys.argv[2:]])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens-v1"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.jsonl", LINES)


def test_the_stored_format(path, folder):
    assert load(path).fingerprint == hashlib.sha256(bytes(JOINED)).hexdigest()
    assert [file.read_bytes() for file in folder.glob("*.bin")] == [bytes(JOINED)]


def test_a_moved_file_is_not_tokenized_again_nor_an_untouched_one_read(path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    monkeypatch.setattr(cache, "_ALWAYS_HASHED", 0)
    load(path)
    monkeypatch.setattr(corpus, "encode_files", lambda *_: pytest.fail("tokenized"))
    assert tokens(moved := path.rename(path.with_name("b.jsonl"))) == JOINED
    monkeypatch.setattr(cache, "_digests", lambda _: pytest.fail("hashed"))
    assert tokens(moved) == JOINED


def test_an_edit_that_keeps_size_and_time_is_noticed(path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    load(path)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(path, LINES.replace("third", "THIRD")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes(tokens(path)).endswith(b"THIRD")


def test_the_field_and_the_format_are_part_of_the_key(tmp_path):
    content = '{"text": "one, two", "title": "three four"}'
    path = write(tmp_path / "a.json", content)
    assert bytes(tokens(path)) == b"one, two" and bytes(tokens(path, text_field="title")) == b"three four"
    assert bytes(tokens(path.rename(tmp_path / "a.txt"))) == content.encode()


@pytest.mark.parametrize("pattern", ["*.bin", "*.json"])
def test_a_damaged_entry_is_made_again(path, folder, pattern):
    load(path)
    for file in folder.glob(pattern):
        file.write_bytes(file.read_bytes()[:9])
    assert tokens(path) == JOINED


def test_a_file_that_grows_while_it_is_read_is_not_cached(path, folder, monkeypatch):
    def growing(*arguments):
        yield from encoding.encode_files(*arguments)
        write(path, LINES * 2)

    monkeypatch.setattr(corpus, "encode_files", growing)
    with pytest.raises(UserError, match="changed while it was read"):
        load(path)
    assert not list(folder.glob("*.bin"))


def test_an_unwritable_cache(path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE", str(path))
    with pytest.raises(UserError, match="Set MOE_CACHE"):
        load(path)


def test_after_a_kill_one_of_the_waiting_jobs_tokenizes(path, folder):
    copy = write(path.with_name("copy.jsonl"), LINES)
    with start(600, f"data.path={path}", program=("-c", STALLING)) as killed:
        try:
            assert killed.stdout.readline() == "tokenizing\n"
            jobs = [start(0.3, f"data.path={each}", program=("-c", STALLING)) for each in (path, path, copy)]
        finally:
            killed.kill()
    outputs = [finish(job) for job in jobs]
    assert sum("tokenizing" in output for output in outputs) == 1
    assert all(hashlib.sha256(bytes(JOINED)).hexdigest() in output for output in outputs)
    assert not list(folder.glob("*.partial")) and tokens(path) == JOINED


@pytest.mark.parametrize("name", ["a.txt.gz", "a.json.gz"])
def test_memory_is_far_below_the_size_of_the_corpus(tmp_path, monkeypatch, name):
    monkeypatch.setattr(encoding, "_BATCH", 1 << 17)
    record = b'{"text": "' + b"some words " * 1000 + b'"}'
    path = write(tmp_path / name, gzip.compress(b"[" + b",".join([record] * 2000) + b"]", 1))
    tracemalloc.start()
    try:
        size, peak = load(path).train.size, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 16e6 and peak < 5e6


@pytest.mark.parametrize("always_hashed", [0, 1 << 24], ids=["large", "small"])
def test_zeroed_tokens_are_made_again(tmp_path, folder, monkeypatch, always_hashed):
    monkeypatch.setattr(cache, "_ALWAYS_HASHED", always_hashed)
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    load(path := write(tmp_path / "a.txt", "words " * 5000))
    (stored,) = folder.glob("*.bin")
    before = stored.stat().st_ctime_ns
    while stored.stat().st_ctime_ns == before:
        with stored.open("r+b") as file:
            file.write(bytes(12_288))
    assert bytes(tokens(path)) == b"words " * 5000
