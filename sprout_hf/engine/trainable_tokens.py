"""Compute the layers in which PEFT trains a few tokens. Its own code copies all of their weights in every call."""

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn


class TokenLayer:
    """An embedding or a head, as its `base` and the vectors that are `trained` by PEFT's `trainable_token_indices`."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = self.base = layer
        self.trained: Tensor | None = None
        if type(layer) is TrainableTokensWrapper:
            adapter = layer.token_adapter
            names = [name for name in adapter.active_adapters if name in adapter.trainable_tokens_delta]
            if len(names) == 1 and not adapter.disable_adapters and not adapter.merged:
                self.base, self.trained = adapter.base_layer, adapter.trainable_tokens_delta[names[0]]
                self.indices = torch.tensor(adapter.token_indices[names[0]], device=self.trained.device)

    def embed(self, ids: Tensor) -> Tensor:
        """Return the float32 embeddings of `ids`."""
        if self.trained is None or type(self.base) is not nn.Embedding:  # a subclass may scale them
            return self.layer(ids).float()
        is_trained, slots = (ids[:, None] == self.indices).max(1)
        return torch.where(is_trained[:, None], nn.functional.embedding(slots, self.trained), self.base(ids)).float()

    def with_trained_logits(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """Return the base's float32 `logits`, with those of the trained tokens in their places."""
        if self.trained is None:
            return logits
        with torch.autocast(hidden.device.type, enabled=False):
            trained = hidden.float() @ self.trained.float().T
        bias = getattr(self.base, "bias", None)
        return logits.index_copy(-1, self.indices, trained if bias is None else trained + bias[self.indices])
