"""`moe sample RUN --prompt TEXT`"""

import argparse
import datetime
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from moe.errors import UserError, escaped, require
from moe.plugins import add_plugin_flag, load_plugins

if TYPE_CHECKING:
    from moe.data.tokenizer import Tokenizer
    from moe.hub.origin import Origin


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    load_plugins(options.plugin)

    # Imported late, so that `--help` does not wait for torch.
    import torch

    from moe.data.tokenizer import load_tokenizer
    from moe.model.generation import Sampling, generate, predictor
    from moe.runs.stored_model import TrainedModel, load_decoder, open_model
    from moe.training.launch.devices import present_accelerator

    stored = open_model(options.run)
    if stored.tokenizer is None:
        raise UserError(f"{options.run} has no tokenizer.json. Copy the one that the model was trained with into it.")
    tokenizer = load_tokenizer(stored.tokenizer)
    prompt, stops = _prompt_and_stops(options, tokenizer, stored.origin)
    ends = {tokenizer.end_of_text, *stops}
    sizes = stored.architecture.model
    require(
        max(prompt) < (sizes.vocab_size or 0),
        f"The tokenizer of {options.run} gives the prompt the id {max(prompt)}, and the model has only "
        f"{sizes.vocab_size} tokens. Replace its tokenizer.json with the one that the model was trained with.",
    )
    context = stored.seq_len if isinstance(stored, TrainedModel) else sizes.max_positions
    if context is not None and len(prompt) > context:
        print(f"The prompt has {len(prompt)} tokens, and the model sees the last {context}.", file=sys.stderr)

    device = "cpu" if options.cpu else present_accelerator()
    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    try:
        decoder = load_decoder(stored, torch.device(device), torch.float32 if device == "cpu" else torch.bfloat16)
        tokens = generate(predictor(decoder, tokenizer.vocab_size), prompt, context, sampling)
        answer = itertools.islice(itertools.takewhile(lambda token: token not in ends, tokens), options.tokens)
        _stream(itertools.chain([] if options.chat else [options.prompt], tokenizer.decode_stream(prompt, answer)))
    except torch.OutOfMemoryError:
        raise UserError(
            f"{options.run} and its text do not fit the free memory of the {device} device. Add --cpu."
        ) from None


def _stream(pieces: Iterable[str]) -> None:
    shown = escaped if sys.stdout.isatty() else str
    try:
        for piece in pieces:
            print(shown(piece), end="", flush=True)
    finally:
        print()


def _prompt_and_stops(
    options: argparse.Namespace, tokenizer: "Tokenizer", origin: "Origin"
) -> tuple[list[int], list[int]]:
    """The ids that the model is given, and those at which it stops."""
    from moe.data.chat.template import ChatTemplate

    if not options.chat:
        # A newline, and not end-of-text, which a model that was trained on one long document has never seen.
        return tokenizer.encode_prompt(options.prompt or "\n") or [tokenizer.end_of_text], origin.stop_tokens
    template = ChatTemplate(tokenizer, options.run, datetime.date.today().isoformat())
    turns = {"system": options.system, "user": options.prompt}
    text = template.prompt([{"role": role, "content": words} for role, words in turns.items() if words is not None])
    return tokenizer.encode(text), origin.for_chats(tokenizer, template.ends).stop_tokens


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("moe sample", description="Continue a text, or answer a message, with a model.")
    parser.add_argument("run", help="a run's folder, a checkpoint, a Hugging Face folder or a Hub id")
    parser.add_argument("--prompt", default="", metavar="TEXT", help="default: the start of a line")
    parser.add_argument("--chat", action="store_true", help="the prompt is a user's message; print the answer")
    parser.add_argument("--system", metavar="TEXT", help="the system message of --chat; default: the template's")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="at most so many new ones; default: 200")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy; default: 0.8")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw among the K likeliest tokens; default: all")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw among the likeliest that add up to P; default: 1"
    )
    parser.add_argument("--cpu", action="store_true", help="in fp32 on the CPU; default: in bf16 on any accelerator")
    parser.add_argument("--seed", type=int, default=0, help="another gives another text; default: 0")
    add_plugin_flag(parser)
    options = parser.parse_args(arguments)
    require(0 < options.tokens < 2**63, f"--tokens {options.tokens} must be from 1 to 2^63 - 1.")
    require(0 <= options.temperature < math.inf, f"--temperature {options.temperature} must be finite, and 0 or more.")
    require(options.top_k is None or options.top_k > 0, f"--top-k {options.top_k} must be 1 or more, or left out.")
    require(0 < options.top_p <= 1, f"--top-p {options.top_p} must be above 0, and at most 1.")
    require(options.prompt or not options.chat, "--chat needs a message to answer. Add --prompt TEXT.")
    require(options.system is None or options.chat, "--system is a message in a chat. Add --chat.")
    require(0 <= options.seed < 2**63, f"--seed {options.seed} must be from 0 to 2^63 - 1.")
    for flag in ("prompt", "system"):
        try:
            (getattr(options, flag) or "").encode()
        except UnicodeEncodeError:
            raise UserError(f"--{flag} is not valid UTF-8. Convert it, for example with iconv.") from None
    return options
