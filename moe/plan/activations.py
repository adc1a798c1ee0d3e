"""The bytes that one micro-batch's forward pass keeps for backward, following moe/model/ line by line."""

from typing import Any

from moe.config.schema import Config
from moe.kernels.attention.operators import LARGEST_HEAD
from moe.model.block import Block
from moe.plan.dispatch import attention_widths, expert_rows, micro_tokens, rows_per_peer
from moe.registry import BACKENDS
from moe.training.precision import DTYPES


class Activations:
    """Of a config with no `auto` left. Vectors of one number per token or head are left out."""

    def __init__(self, config: Config) -> None:
        self.config, self.model, self.backend = config, config.model, BACKENDS[config.backend.name]
        self.tokens = micro_tokens(config)
        self.item = DTYPES[config.trainer.precision].itemsize
        self.on_cpu = config.trainer.accelerator == "cpu"
        self.fused = config.trainer.accelerator == "cuda" and not self.backend.oracle  # router and loss
        self.casts = self.fused and config.trainer.precision == "fp8"  # the emulation stores none
        self.stream = self.tokens * self.model.hidden * self.item  # one copy of the hidden states

    def kept(self, block: Block) -> float:
        """From forward to backward. A block that is recomputed keeps its input, and a half of one its norm."""
        if self.model.recompute is True:
            return self.stream
        halves = (size for half, size in self._halves(block).items() if not self.model.recomputes(half))
        return 2 * self.normed(self.model.hidden) + sum(halves)

    def recomputed(self, block: Block) -> float:
        """What its backward pass adds to that."""
        halves = (size for half, size in self._halves(block).items() if self.model.recomputes(half))
        return 2 * self.normed(self.model.hidden) * (self.model.recompute is True) + sum(halves)

    def mtp_join(self) -> float:
        """Of one depth, besides its block: the norms of its two inputs and of its output."""
        return 3 * self.normed(self.model.hidden)

    def normed(self, width: int) -> float:
        """A norm, and the projections that keep its output."""
        return self._norm(width) + self.tokens * width * self.item

    def workspace(self, block: Any) -> float:
        """What its backward pass adds for a moment: the gradients of the rows of the experts, or of the MLP."""
        if not block.is_sparse:
            return self._mlp(block.mlp) / 2
        wide = 1 if self.backend.fused else 2
        row = (wide * self.model.hidden + 2 * self.model.expert_width) * self.item
        return expert_rows(self.config) * (row + 2 * self.model.expert_width * self.casts)

    def _halves(self, block: Any) -> dict[str, float]:
        mlp = self._moe(block.mlp) if block.is_sparse else self._mlp(block.mlp)
        return {"attention": self._attention(block.self_attn), "mlp": mlp}

    def _norm(self, width: int) -> float:
        """The fused kernel keeps its input. A CPU has none, and keeps the input and the normalised values in fp32."""
        return self.tokens * width * (8 if self.on_cpu else self.item)

    def _attention(self, attention: Any) -> float:
        model = self.model
        key_heads, value_size, cp = model.num_kv_heads, model.value_dim or model.head_size, self.config.parallel.cp
        widths = attention_widths(self.config)
        # The output that has been traded back is a second copy.
        kept: float = self.tokens * (sum(widths) + widths[-1] * (cp > 1)) * self.item
        if model.qk_norm != "none":
            kept += self._norm((model.heads + key_heads) * model.head_size)
        if model.kv_rank is not None:  # the latents, and the unrotated keys, which share a buffer with the values
            kept += self.normed(model.kv_rank + (model.q_rank or 0))
            kept += self.tokens * model.heads * (model.head_size - model.rotary_size) * self.item
        data = self.config.data
        skips = self.fused and self.item == 2 and max(model.head_size, value_size) <= LARGEST_HEAD
        slides = (getattr(attention, "window", None) or data.seq_len) < data.seq_len
        if (data.document_mask or data.has_chats or slides or model.attention_sinks) and not skips:  # the dense mask
            kept += self.tokens * data.seq_len * self.item * (model.heads if model.attention_sinks else cp)
        # Where no fused attention kernel applies, PyTorch keeps the probabilities, in fp32.
        unfused = value_size != model.head_size if self.on_cpu else self.item == 4 and key_heads != model.heads
        return kept + unfused * self.tokens * model.heads * self.config.data.seq_len * 4

    def _mlp(self, mlp: Any) -> float:
        """Gate, up, the activated gate and the product."""
        return 0 if mlp is None else self.tokens * 4 * mlp.up_proj.out_features * self.item

    def _moe(self, layer: Any) -> float:
        config, hidden, width = self.config, self.model.hidden, self.model.expert_width
        if self.fused:  # the fp32 logits
            router = self.tokens * 4 * config.moe.num_experts
        else:  # in fp32: the gate's input, then logits, log-scores and scores
            router = self.tokens * 4 * (hidden * (self.item != 4) + 3 * config.moe.num_experts)
        if self.backend.fused:  # the pre-activation, and the tokens if they came from other ranks
            arrived = config.layout.ep * rows_per_peer(config) if config.layout.ep > 1 else 0
            routed = expert_rows(config) * 2 * width + arrived * hidden
        elif self.backend.oracle:  # it also keeps each row's output, and that weighted in fp32
            routed = self.tokens * config.topk.k * (2 * hidden + 4 * width + hidden * 4 // self.item)
        else:  # the gathered rows, what an MLP keeps, and its product weighted
            routed = expert_rows(config) * (hidden + 5 * width)
        if layer.experts.lora_scale is not None and not self.backend.adapters:  # matrices with the adapters merged in
            routed += (layer.experts.gate_up_proj.numel() + layer.experts.down_proj.numel()) // config.layout.ep
        indices = expert_rows(config) * 40
        return router + routed * self.item + indices + self._mlp(layer.shared_experts)
