"""What the decoder's tensors are called in a Hugging Face checkpoint."""

from torch import Tensor

_RENAMED = {"router.gate.weight": "gate.weight", "router.selection_bias": "gate.e_score_correction_bias"}
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def whole_name(name: str) -> str:
    """As transformers holds the tensor in memory, with the experts stacked."""
    for ours, theirs in _RENAMED.items():
        name = name.replace(ours, theirs)
    return name if name.startswith("lm_head") else f"model.{name}"


def is_stacked(name: str) -> bool:
    return ".mlp.experts." in name


def split_names(name: str, model_type: str, expert: int = 0) -> list[str]:
    """As releases store it: one name, or for stacked experts the matrices whose rows make up that expert's."""
    names = [whole_name(name)]
    if is_stacked(name):
        prefix, _, projection = names[0].rpartition(".")
        names = [f"{prefix}.{expert}.{part}.weight" for part in _PARTS[projection]]
    if model_type == "mixtral":
        for common, own in _MIXTRAL.items():
            names = [each.replace(common, own) for each in names]
    return names


def split_tensors(name: str, tensor: Tensor, model_type: str) -> dict[str, Tensor]:
    """Views of `tensor` under the names of a release."""
    pieces: dict[str, Tensor] = {}
    for expert, matrix in enumerate(tensor if is_stacked(name) else [tensor]):
        names = split_names(name, model_type, expert)
        pieces.update(zip(names, matrix.chunk(len(names)), strict=True))
    return pieces
