import pytest

from moe.commands.hydra_app import compose
from moe.commands.main import main
from moe.data.corpus import load_corpus
from moe.errors import UserError
from tests.data.corpora import load, tokens, write
from tests.support import train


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


@pytest.mark.parametrize("pattern", [".", "**/*.txt", "*/*.txt", "*"])
def test_a_file_with_two_names_is_read_once(tmp_path, pattern):
    write(tmp_path / "v1/a.txt", "only once")
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/b.txt").symlink_to("a.txt")
    assert documents(tmp_path / pattern) == ["only once"]


@pytest.mark.parametrize("second", ["a.txt", "b.txt"])
def test_a_list_is_told_of_data_mix(folder, capsys, second):
    main(["prepare", f"data.path=[{folder}/a.txt,{folder}/{second}]", "data.seq_len=2"])
    output = capsys.readouterr().out
    assert "sources of data.mix" in output and ("that it repeats" in output) == (second == "a.txt")


def test_a_val_path_within_the_path_is_not_trained_on(folder):
    source = load(folder, val_path=str(folder / "a.txt"))
    assert (bytes(source.train.tokens), bytes(source.validation.tokens)) == (b"C.TXT\xffa/z.txt\xffb.txt", b"a.txt")


def test_a_run_says_its_epochs_and_its_outputs_are_no_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write(tmp_path / "a.txt", "0123456789" * 4).parent)
    monkeypatch.setenv("MOE_CACHE", "cache")
    train("outputs/first", "data.path=.", "trainer.max_steps=1")
    output = capsys.readouterr().out
    assert "makes 4.00 epochs" in output and "only 2 sequence(s), so a batch repeats some" in output
    write(tmp_path / "multirun/0/error.txt", "It failed.")
    assert documents(".") == documents("**/*.*") == ["0123456789" * 4]
