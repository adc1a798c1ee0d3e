"""A real model learns a new way to answer. It downloads 2.7 GB, and needs about 8 GB of memory."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe.commands.main import main
from tests.data.corpora import chat, json_lines, write
from tests.hub.releases import GRANITE, downloads
from tests.support import assert_close, read_rows, relative_error

pytestmark = downloads

SYSTEM = [{"role": "system", "content": "Be brief."}]  # the template's own is longer than a whole conversation
# Written by a model. Every answer is wrapped as a sailor's radio call.
TRAINED_ON = {
    "What is the capital of France?": "It is Paris",
    "How many legs has a spider?": "It has eight",
    "What colour is a ripe banana?": "It is yellow",
    "Who wrote Hamlet?": "Shakespeare did",
    "What is two plus three?": "It is five",
    "Which planet is the largest?": "It is Jupiter",
    "What do bees make?": "They make honey",
    "Name a fruit.": "An apple",
    "Which day follows Monday?": "Tuesday does",
    "Where do penguins live?": "In Antarctica",
    "What is frozen water called?": "It is ice",
    "Is the sun a star?": "Yes, it is",
    "How many days has a week?": "It has seven",
    "What language is spoken in Brazil?": "Portuguese is",
    "Which animal barks?": "A dog does",
    "What is the opposite of hot?": "It is cold",
}
HELD_OUT = {
    "What is the capital of Japan?": "It is Tokyo",
    "What colour is grass?": "It is green",
    "What do cows drink?": "They drink water",
}
SHORT = (
    "recipe=finetune_lora lora.rank=8 model.recompute=false data.seq_len=128 data.global_batch=1 optim.lr=5e-4 "
    "optim.warmup_steps=2 optim.min_lr_ratio=0.5 trainer.max_steps=10 trainer.val_every=1 trainer.accelerator=cpu "
    "trainer.checkpoint=weights logger=none"
)


def chats(path, answers):
    records = ({"messages": SYSTEM + chat(asked, f"Ahoy! {said}. Over and out.")} for asked, said in answers.items())
    return write(path, json_lines(records))


@torch.no_grad()
def answer(model, tokenizer):
    """To a held-out question, with the logits of its first token."""
    messages = SYSTEM + chat("What is the capital of Japan?")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    result = model.generate(
        **prompt, do_sample=False, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
    )
    text = tokenizer.decode(result.sequences[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    print(text)
    return text, result.logits[0]


@pytest.mark.timeout(3600)
def test_the_export_and_the_adapter_answer_in_the_new_way(tmp_path):
    run, merged, adapter = (str(tmp_path / name) for name in ("run", "merged", "adapter"))
    data = f"data.path={chats(tmp_path / 'a.jsonl', TRAINED_ON)} data.val_path={chats(tmp_path / 'b.jsonl', HELD_OUT)}"
    main(["train", *f"{SHORT} init_from={GRANITE} {data} hydra.run.dir={run}".split()])
    losses = [row["val/loss"] for row in read_rows(run)]
    assert losses[-1] < losses[0] / 4
    main(["export", run, merged])
    main(["export", run, adapter, "--adapter"])

    text, logits = answer(AutoModelForCausalLM.from_pretrained(merged), AutoTokenizer.from_pretrained(merged))
    assert text.startswith("Ahoy!") and "Tokyo" in text and text.endswith("Over and out.")
    base, tokenizer = (
        AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32),
        AutoTokenizer.from_pretrained(adapter),
    )
    assert "Ahoy" not in answer(base, tokenizer)[0]
    adapted_text, adapted_logits = answer(peft.PeftModel.from_pretrained(base, adapter), tokenizer)
    print(f"Held-out losses: {losses}. Relative error of PEFT's logits: {relative_error(adapted_logits, logits):.1e}")
    assert adapted_text == text
    assert_close(adapted_logits, logits, 1e-4)
