import pytest

from moe.commands.hydra_app import compose
from moe.data.corpus import load_corpus
from moe.errors import UserError
from tests.data.corpora import tokens, write


@pytest.fixture
def folder(tmp_path):
    for name in ["b.txt", "a/z.txt", "C.TXT", "a.txt", "README.md", ".hidden.txt", ".git/x.txt", "code.py"]:
        write(tmp_path / name, name)
    write(tmp_path / "empty.txt", "")
    (tmp_path / "a" / "circle").symlink_to(tmp_path / "a")
    return tmp_path


def documents(path):
    return [each.decode() for each in bytes(tokens(path)).split(b"\xff")]


def test_a_folder_gives_its_data_files_in_sorted_order(folder):
    assert documents(folder) == ["C.TXT", "a/z.txt", "a.txt", "b.txt"]


def test_a_glob_gives_what_it_matches(folder):
    (folder / "a" / "second circle").symlink_to(folder / "a")
    assert documents(folder / "**/*.txt") == ["a/z.txt", "a.txt", "b.txt"]
    assert documents(folder / "*.py") == ["code.py"]


def test_a_list_on_the_command_line_keeps_its_order(folder):
    data = compose([f"data.path=[{folder}/b.txt,{folder}/a,{folder}/*.py]", "data.seq_len=2"]).data
    (source,) = load_corpus(data).sources
    assert bytes(source.train.tokens) + bytes(source.validation.tokens) == b"b.txt\xffa/z.txt\xffcode.py"


@pytest.mark.parametrize("value", ["[]", "''", "[a,null]", "[[a]]", "{a:b}"])
def test_what_is_no_path_is_refused(value):
    with pytest.raises(UserError, match=r"data\.path"):
        compose([f"data.path={value}"])


def test_text_and_tokens_do_not_mix(folder):
    write(folder / "train.bin", b"")
    with pytest.raises(UserError, match=r"both token files .*train\.bin"):
        tokens(folder)
