"""The Lightning data module. One training batch is one optimizer step: this rank's share of a global batch."""

from collections.abc import Iterator
from dataclasses import dataclass

from lightning import LightningDataModule

from moe.data.stream import Batch, TokenStream


@dataclass(frozen=True)
class _Validation:
    """Read anew for each validation."""

    stream: TokenStream

    def __iter__(self) -> Iterator[Batch]:
        return self.stream.validation()


class TokenData(LightningDataModule):
    def __init__(self, stream: TokenStream) -> None:
        super().__init__()
        self.stream = stream

    def train_dataloader(self) -> TokenStream:
        return self.stream

    def val_dataloader(self) -> _Validation:
        return _Validation(self.stream)
