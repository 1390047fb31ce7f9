"""Muon for the layers' matrices and AdamW for the rest, in one optimizer.

`torch.optim.Muon` always computes in bfloat16, which most CPUs run many times slower than float32.
"""

from collections import defaultdict

import torch
from torch import Tensor
from transformers import TrainingArguments

from sprout_hf.loading.inspection import CausalLM

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic, as in torch.optim.Muon
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a batch towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class MuonWithAdamW(torch.optim.AdamW):
    """Muon with AdamW. Muon's steps are scaled to the size of AdamW's, so both share a learning rate and decay."""

    def __init__(self, model: CausalLM, args: TrainingArguments) -> None:
        outer_layers = model.get_input_embeddings(), model.get_output_embeddings()
        embeddings = {id(p) for layer in outer_layers for p in layer.parameters()}
        embeddings |= {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups: list[dict] = [
            {"params": [p for p in trainable if p.ndim == 2 and id(p) not in embeddings], "muon": True},
            {"params": [p for p in trainable if p.ndim > 2 or (p.ndim == 2 and id(p) in embeddings)]},
            {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
        ]
        betas = (args.adam_beta1, args.adam_beta2)
        # With loss scaling, a fused optimizer is trusted to skip bad steps itself, which the Muon half would not.
        super().__init__(groups, args.learning_rate, betas, args.adam_epsilon, args.weight_decay, fused=not args.fp16)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for shape, parameters in by_shape.items():
            momenta = torch.stack([self._nesterov(parameter, parameter.grad) for parameter in parameters])
            for parameter, update in zip(parameters, orthogonalise(momenta), strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
                parameter.grad = None  # so that AdamW skips it
        super().step()

    def _nesterov(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))  # AdamW's loader wants a step
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
