"""Times `moe prepare` against the `tokenizers` library alone, on a corpus and on one ten times larger.

    python scripts/benchmark_prepare.py [--megabytes 10] [--repeats 3] [--tokenizer openai-community/gpt2]

It also prepares the same text as chats, with a plain template, and starts a run on a mix of 200 sources.

The documents are stretches of Python's standard library. Each figure is the median over whole processes, start-up
included, run by turns so that a busy machine slows all alike.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

# The library at its fastest: batches, no offsets, and the ids neither fetched nor written.
LIBRARY = """
import itertools, json, sys, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1])
with open(sys.argv[2], encoding="utf-8") as lines:
    while batch := [json.loads(line)["text"] for line in itertools.islice(lines, 1000)]:
        tokenizer.encode_batch_fast(batch, add_special_tokens=False)
"""
# In a process of its own, because a child's peak memory starts from its parent's.
SAVE = "import pathlib, sys, moe.data.tokenizer as t; t.load_tokenizer(sys.argv[1]).save(pathlib.Path(sys.argv[2]))"
DOCUMENT = 4000  # characters
TURN = 250  # characters; a conversation has four
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
SOURCES = 200


def write_corpus(stem: Path, size: int) -> None:
    """The same text as JSON Lines, as one text file and as chats."""
    sources = itertools.cycle(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
    with (
        stem.with_suffix(".jsonl").open("w", encoding="utf-8") as lines,
        stem.with_suffix(".txt").open("w", encoding="utf-8") as plain,
        stem.with_suffix(".ndjson").open("w", encoding="utf-8") as chats,
    ):
        while size > 0:
            text = next(sources).read_text(encoding="utf-8")[:size]
            size -= plain.write(text)
            for start in range(0, len(text), DOCUMENT):
                print(json.dumps({"text": text[start : start + DOCUMENT]}), file=lines)
            for start in range(0, len(text), 4 * TURN):
                turns = [
                    {"role": role, "content": text[start + at * TURN :][:TURN]}
                    for at, role in enumerate(2 * ["user", "assistant"])
                ]
                print(json.dumps({"messages": turns}), file=chats)


def write_mix(folder: Path) -> list[str]:
    """The overrides of a mix whose sources have 20 KB each."""
    overrides = []
    for number in range(SOURCES):
        (path := folder / f"source-{number}.txt").write_text(f"{number:9} and so on" * 1000, encoding="utf-8")
        overrides += [f"+data.mix.s{number}.path='{path}'", f"+data.mix.s{number}.weight={number + 1}"]
    return overrides


def measure(*arguments: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of a Python process with an empty token cache."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], env=os.environ | {"MOE_CACHE": cache}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            output.seek(0)
            sys.exit(output.read())
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=10, help="of the smaller corpus")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    options = parser.parse_args()

    print("| Text | Run | Wall s | CPU s | Peak MB | Wall / library | CPU / library |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        measure("-c", SAVE, options.tokenizer, folder)
        Path(folder, "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
        corpus, prepare = Path(folder, "corpus"), ["-m", "moe", "prepare", f"data.tokenizer='{folder}'"]
        commands = {
            "library alone": ["-c", LIBRARY, f"{folder}/tokenizer.json", f"{corpus}.jsonl"],
            "JSON Lines": [*prepare, f"data.path='{corpus}.jsonl'"],
            "one text file": [*prepare, f"data.path='{corpus}.txt'"],
            "chats": [*prepare, f"data.path='{corpus}.ndjson'", "data.format=chat", "data.seq_len=2048"],
        }
        for megabytes in (options.megabytes, 10 * options.megabytes):
            write_corpus(corpus, int(megabytes * 1e6))
            rounds = [[measure(*command) for command in commands.values()] for _ in range(options.repeats)]
            medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
            for name, (wall, cpu, peak) in zip(commands, medians, strict=True):
                ratios = f"{wall / medians[0][0]:.2f} | {cpu / medians[0][1]:.2f}"
                print(f"| {megabytes:g} MB | {name} | {wall:.1f} | {cpu:.1f} | {peak:.0f} | {ratios} |", flush=True)
        run = ["-m", "moe", "train", "recipe=smoke", "logger=none", "trainer.accelerator=cpu"]
        for name, data in (
            ("one source", [f"data.path='{folder}/source-0.txt'"]),
            (f"{SOURCES} sources", write_mix(Path(folder))),
        ):
            wall, cpu, _ = measure(*run, *data, f"hydra.run.dir='{folder}/{name}'")
            print(f"\nA whole smoke run on {name}, with an empty cache: {wall:.1f} s, and {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
