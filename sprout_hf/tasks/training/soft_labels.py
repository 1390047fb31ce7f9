"""Distil a classifier's soft labels into a model whose labels are one token each.

A row's own label says nothing about the others. A classifier's probabilities also say which of them are close, and
that is much of what a model lacks when it has only a few rows for each label.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize
from transformers import AutoModel, AutoTokenizer

from sprout_hf.engine.forward import micro_batch_scores
from sprout_hf.engine.linear import Head, Logits, Scores, score_logits
from sprout_hf.engine.patch import to_sequences
from sprout_hf.errors import as_sprout_error
from sprout_hf.loading.inspection import CausalLM
from sprout_hf.tasks.scoring.classifier import regression, text_of, vectorizer
from sprout_hf.tokenization.rows import Row, UnusableRecord, answer_of
from sprout_hf.tokenization.sequences import IGNORE, RowTokenizer
from sprout_hf.trainers.base import SproutTrainer
from sprout_hf.trainers.micro_batches import Batch
from sprout_hf.utils.display import progress_bar

_TEMPERATURE = 2.0
_SOFT_SHARE = 0.9  # of the loss for the choice among the labels; the rest is for the row's own label
_EMBEDDED_TOKENS = 256
_EMBEDDING_BATCH = 32
_MOST_FEATURES = 20_000


@torch.no_grad()
def sentence_embeddings(texts: Sequence[str], name: str) -> np.ndarray:
    """Return the mean of each text's last hidden states under the encoder `name`, scaled to a length of 1."""
    with as_sprout_error(f"cannot load the embedding model {name}; --embedding_model none does without it"):
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    sums = []
    with progress_bar("Embedding", len(texts), "row") as bar:
        for start in range(0, len(texts), _EMBEDDING_BATCH):
            batch = list(texts[start : start + _EMBEDDING_BATCH])
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=_EMBEDDED_TOKENS, return_tensors="pt")
            sums.append((model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
            bar.update(len(batch))
    return normalize(torch.cat(sums)).numpy()


def classifier_logits(texts: Sequence[str], labels: Sequence[str], embedding_model: str | None) -> np.ndarray:
    """Fit logistic regression to the rows, and return its logits for each of them, with the labels in sorted order.

    Its features are TF-IDF or sentence embeddings, whichever more often gives a row's nearest neighbour its label.
    So a language that the embedding model does not know gets TF-IDF.
    """
    from sklearn.neighbors import NearestNeighbors  # scikit-learn is slow to import

    def agreement(features: np.ndarray) -> float:
        nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(features).kneighbors(return_distance=False)
        return float(np.mean(np.take(labels, nearest[:, 0]) == labels))

    candidates = [vectorizer(_MOST_FEATURES).fit_transform(texts)]
    if embedding_model:
        candidates.append(sentence_embeddings(texts, embedding_model))
    features = max(candidates, key=agreement)
    with warnings.catch_warnings(action="ignore"):  # it warns where most labels have a single row
        return regression().fit(features, labels).predict_log_proba(features)


@dataclass(frozen=True, kw_only=True)
class _LabelHead(Head):
    """A head that also returns the logits of the `labels`, which are token ids."""

    labels: Tensor

    def score_chunk(self, model: CausalLM, hidden: Tensor, targets: Tensor) -> Scores:
        logits = Logits(model)(hidden)
        return {"label_logits": logits[:, self.labels]} | score_logits(logits, targets)


@dataclass(frozen=True)
class _SoftLabel:
    place: int  # of the label among the row's trained tokens
    index: int  # of the row's own label among the `logits`
    logits: Tensor  # the classifier's

    def distillation_minus_cross_entropy(self, logits: Tensor) -> Tensor:
        """Return Hinton's distillation loss for the model's `logits` of the labels, less their cross-entropy.

        SFT's loss includes that cross-entropy. The rest of it teaches the model to write some label, and then to stop.
        """
        student = (logits / _TEMPERATURE).log_softmax(0)
        teacher = (self.logits.to(logits.device) / _TEMPERATURE).log_softmax(0)
        divergence = kl_div(student, teacher, reduction="sum", log_target=True)
        return _TEMPERATURE**2 * divergence + logits.log_softmax(0)[self.index]


class DistillationLoss:
    """A trainer's `training_loss`: SFT's, with most of the choice among the labels taught by the classifier.

    Args:
        trainer: The trainer, whose model is trained.
        rows: The training rows, to which the classifier is fitted.
        row_tokenizer: The trainer's, which has an answer token for each label.
        embedding_model: The sentence embedding model that the classifier may use.
    """

    def __init__(
        self, trainer: SproutTrainer, rows: Sequence[Row], row_tokenizer: RowTokenizer, embedding_model: str | None
    ) -> None:
        self.trainer = trainer
        labels = [str(answer_of(row)) for row in rows]
        ids = [row_tokenizer.answer_tokens[label] for label in sorted(set(labels))]
        self.head = _LabelHead(trainer.patch.head.chunk_tokens, labels=torch.tensor(ids, device=trainer.args.device))
        logits = torch.from_numpy(classifier_logits(list(map(text_of, rows)), labels, embedding_model)).float()
        self.soft_labels: dict[bytes, _SoftLabel] = {}  # by a row's input ids, since the trainer shuffles its rows
        for row, label, own_logits in zip(rows, labels, logits, strict=True):
            with suppress(UnusableRecord):
                sequence, token = row_tokenizer.row(row)[-1].sequence(), row_tokenizer.answer_tokens[label]
                for place in np.flatnonzero(sequence.targets[sequence.targets != IGNORE] == token):
                    self.soft_labels[sequence.inputs.tobytes()] = _SoftLabel(int(place), ids.index(token), own_logits)

    def __call__(self, batch: Batch) -> Tensor:
        """Return the mean of the rows' losses, each summed over its tokens."""
        layout = batch.get("attention_mask"), batch.get("position_ids")
        sequences = to_sequences(batch["input_ids"], batch["labels"], *layout) or []
        with self.trainer.accelerator.autocast():
            scores = micro_batch_scores(self.trainer.model, sequences, self.head)
        loss = -scores["log_probs"].sum()
        label_logits = scores["label_logits"].split([len(sequence.weights) for sequence in sequences])
        for sequence, logits in zip(sequences, label_logits, strict=True):
            soft_label = self.soft_labels.get(sequence.inputs.tobytes())
            if soft_label:
                loss = loss + _SOFT_SHARE * soft_label.distillation_minus_cross_entropy(logits[soft_label.place])
        return loss / len(sequences)
