"""Multi-token prediction, against transformers' layers and against each document alone."""

import torch
import torch.nn.functional as F
from transformers.modeling_layers import MtpModel

from moe.commands.hydra_app import compose
from moe.data.stream import Batch
from moe.model.decoder import Decoder
from moe.training.step.terms import MtpLoss
from tests.model import test_against_transformers as families
from tests.model.test_decoder import build
from tests.support import assert_close


def our_names(tensors):
    renamed = {name.replace("mtp_block", "block").replace("post_norm", "norm"): each for name, each in tensors.items()}
    return families.in_our_layout(renamed, "glm45")


def test_loss_and_gradients_are_those_of_transformers():
    theirs, _ = families.build("glm45", "reference")
    theirs.config.num_nextn_predict_layers = 2
    mtp = MtpModel(theirs, 2)
    for name, tensor in mtp.layers.state_dict().items():
        tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    whole = torch.nn.ModuleDict({"model": theirs.model, "lm_head": theirs.lm_head, "mtp": mtp.layers})
    overrides = ["moe=glm45", *families.FAMILIES["glm45"][2], *families.OUR_SIZES, "model.mtp_depth=2"]
    ours = Decoder(compose(overrides), vocab_size=50)
    ours.load_state_dict(our_names(whole.state_dict()))
    text = torch.randint(50, (2, 20))
    batch = Batch(text[:, :-1], text[:, 1:])

    hidden, expected = theirs.model(batch.inputs).last_hidden_state, 0
    for depth in (1, 2):
        positions = torch.arange(depth, 19)[None]
        hidden = mtp.forward_layer(depth - 1, hidden[:, :-1], positions, None, input_ids=batch.inputs[:, depth:])
        expected += F.cross_entropy(theirs.lm_head(hidden).mT, text[:, depth + 1 :], reduction="sum")
    term = MtpLoss(ours)
    actual = term.sums(ours(**batch.arguments), batch)
    assert_close(actual, expected)
    assert term.tokens(batch).sum() == 2 * (18 + 17)
    (actual + expected).backward()
    gradients = [{name: each.grad for name, each in model.named_parameters()} for model in (ours, whole)]
    assert_close(gradients[0], our_names(gradients[1]))


def test_nothing_is_predicted_across_a_boundary_or_outside_the_loss_mask():
    term = MtpLoss(decoder := build("model.mtp_depth=2"))
    inputs, targets, counted = torch.randint(256, (1, 14)), torch.randint(256, (1, 14)), torch.rand(1, 14) < 0.7
    documents = torch.tensor([[0] * 5 + [1] + [2] * 8])
    positions = torch.tensor([[*range(5), 0, *range(8)]])
    packed = Batch(inputs, targets, None, counted, positions, documents)
    actual = term.sums(decoder(**packed.arguments), packed)

    expected, tokens = 0, 0
    for own, labels, kept in zip(*(each.split([5, 1, 8], 1) for each in (inputs, targets, counted)), strict=True):
        for depth, logits in enumerate(decoder(own).mtp_logits, 1):
            wanted = kept[:, depth:]
            expected += F.cross_entropy(logits[:, :-depth][wanted], labels[:, depth:][wanted], reduction="sum")
            tokens += wanted.sum()
    assert_close(actual, expected)
    assert term.tokens(packed).sum() == tokens
