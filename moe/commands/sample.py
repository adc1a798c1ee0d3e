"""`moe sample RUN --prompt TEXT`"""

import argparse
import itertools
import math
import sys
from collections.abc import Sequence

from moe.errors import UserError, require
from moe.plugins import add_plugin_flag, load_plugins


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    load_plugins(options.plugin)

    # Imported late, so that `--help` does not wait for torch.
    from moe.data.tokenizer import load_tokenizer
    from moe.model.generation import generate
    from moe.runs.stored_model import TrainedModel, build_model, open_model

    stored = open_model(options.run)
    if stored.tokenizer is None:
        raise UserError(f"{options.run} has no tokenizer.json. Copy the one that the model was trained with into it.")
    tokenizer = load_tokenizer(stored.tokenizer)
    # A newline, and not end-of-text, which a model that was trained on one long document has never seen.
    prompt = tokenizer.encode_prompt(options.prompt or "\n") or [tokenizer.end_of_text]
    sizes = stored.architecture.model
    require(
        max(prompt) < (sizes.vocab_size or 0),
        f"The tokenizer of {options.run} gives the prompt the id {max(prompt)}, and the model has only "
        f"{sizes.vocab_size} tokens. Replace its tokenizer.json with the one that the model was trained with.",
    )
    context = stored.seq_len if isinstance(stored, TrainedModel) else sizes.max_positions
    if context is not None and len(prompt) > context:
        print(f"The prompt has {len(prompt)} tokens, and the model sees the last {context}.", file=sys.stderr)

    tokens = generate(
        build_model(stored),
        prompt,
        context=context,
        vocab_size=tokenizer.vocab_size,
        temperature=options.temperature,
        top_k=options.top_k,
        seed=options.seed,
    )
    document = itertools.takewhile(lambda token: token != tokenizer.end_of_text, tokens)
    try:
        print(options.prompt, end="", flush=True)
        for piece in tokenizer.decode_stream(prompt, itertools.islice(document, options.tokens)):
            print(piece, end="", flush=True)
    finally:
        print()


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("moe sample", description="Continue a text with a trained model, on the CPU.")
    parser.add_argument("run", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="default: the start of a line")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="at most so many new ones; default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy; default: 0.8")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens; default: all")
    parser.add_argument("--seed", type=int, default=0, help="another gives another text; default: 0")
    add_plugin_flag(parser)
    options = parser.parse_args(arguments)
    require(0 < options.tokens < 2**63, f"--tokens {options.tokens} must be from 1 to 2^63 - 1.")
    require(0 <= options.temperature < math.inf, f"--temperature {options.temperature} must be finite, and 0 or more.")
    require(options.top_k is None or options.top_k > 0, f"--top-k {options.top_k} must be 1 or more, or left out.")
    require(0 <= options.seed < 2**63, f"--seed {options.seed} must be from 0 to 2^63 - 1.")
    try:
        options.prompt.encode()
    except UnicodeEncodeError:
        raise UserError("--prompt is not valid UTF-8. Convert it, for example with iconv.") from None
    return options
