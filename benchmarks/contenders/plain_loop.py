"""The original's method: a plain PyTorch model and loop, over batches that are padded to their longest row."""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


class Block(nn.Module):
    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attn_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.w1, self.w3 = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.w2 = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(states: Tensor) -> Tensor:
            first, second = states.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        normed = self.attn_norm(x)
        q, k, v = (w(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.wo(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.w2(functional.silu(self.w1(normed)) * self.w3(normed))


class Model(nn.Module):
    def __init__(self, config: dict[str, int]) -> None:
        super().__init__()
        width, heads = config["hidden_size"], config["num_attention_heads"]
        self.embedding = nn.Embedding(config["vocab_size"], width)
        layers = range(config["num_hidden_layers"])
        self.blocks = nn.ModuleList(Block(width, config["intermediate_size"], heads) for _ in layers)
        self.norm = nn.RMSNorm(width, 1e-5)
        frequencies = 10_000 ** -torch.arange(0, 1, 2 * heads / width)
        angles = torch.outer(torch.arange(config["max_position_embeddings"]), frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.cos[: ids.shape[1]], self.sin[: ids.shape[1]])
        return self.norm(x) @ self.embedding.weight.T


def summed_loss(model: Model, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--micro_batch", type=int, default=16)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    model = Model(json.loads((args.model / "config.json").read_text()))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    loss_of = torch.compile(summed_loss, dynamic=True) if args.compile else summed_loss
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    rows = [(torch.tensor(row["ids"]), torch.tensor(row["labels"])) for row in rows]

    args.out.mkdir()
    (args.out / "run.json").touch()
    for first in range(0, len(rows), args.batch):
        batch = rows[first : first + args.batch]
        supervised = sum(int((labels != -100).sum()) for _, labels in batch)
        for start in range(0, len(batch), args.micro_batch):
            ids, labels = zip(*batch[start : start + args.micro_batch], strict=True)
            inputs = pad_sequence([own[:-1] for own in ids], batch_first=True)
            targets = pad_sequence([own[1:] for own in labels], batch_first=True, padding_value=-100)
            (loss_of(model, inputs, targets) / supervised).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with (args.out / "metrics.jsonl").open("a") as log:
            print(json.dumps({"tokens": sum(len(ids) - 1 for ids, _ in batch)}), file=log)


if __name__ == "__main__":
    main()
