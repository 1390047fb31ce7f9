"""The library inside an application, beside its threads and its random state."""

import asyncio
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import same_weights, sprout, uneven_pairs
from transformers import AutoModelForCausalLM

from sprout_hf import SproutError, finetune
from sprout_hf.client import ServiceClient
from sprout_hf.engine.workers import close_workers

SETTINGS = {"epochs": 2, "batch_size": 3, "learning_rate": 1e-2, "lora": True, "lora_dropout": 0.2}


def seed_all():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(7)


def draw():
    return random.random(), np.random.random(), torch.rand(1).item()


def process_state():
    loggers = {name: (own.level, list(own.handlers)) for name in ("", "sprout_hf", "transformers", "trl", "datasets")
               for own in [logging.getLogger(name)]}  # fmt: skip
    return dict(os.environ), loggers, torch.get_num_threads(), torch.is_grad_enabled()


def is_tied(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_training_leaves_the_applications_rng_logging_and_environment_alone(tiny, method):
    seed_all()
    expected, before = [draw() for _ in range(9)], process_state()
    seed_all()
    drawn, settings = [], SETTINGS | {"method": method, "output_dir": "out", "resume": True}
    for more in ({"stop_after": 1}, {}):
        for _ in finetune(tiny, uneven_pairs(), on_progress=lambda _: drawn.append(draw()), **settings, **more):
            drawn.append(draw())
    ServiceClient().create_lora_training_client(str(tiny), rank=2, seed=0)
    assert [*drawn, draw()] == expected and process_state() == before


def test_two_runs_at_once_end_as_each_does_alone(tiny):
    def train(folder, seed):
        list(finetune(tiny, uneven_pairs(), output_dir=folder, seed=seed, **SETTINGS))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, ["together-0", "together-1"], [0, 1]))
    for seed in (0, 1):
        train(f"alone-{seed}", seed)
        assert same_weights(f"alone-{seed}", f"together-{seed}")
    assert is_tied(tiny) and not same_weights("alone-0", "alone-1")


def test_clients_load_at_once(tiny):
    async def load():
        service = ServiceClient()
        return await asyncio.gather(*(service.create_lora_training_client_async(str(tiny), rank=2) for _ in range(6)))

    assert len({client.get_info().model_id for client in asyncio.run(load())}) == 6 and is_tied(tiny)


def test_a_callback_that_raises_loses_no_step(tiny):
    run = finetune(tiny, uneven_pairs(), on_progress=lambda progress: 1 / (progress.step - 2), **SETTINGS)
    with pytest.raises(ZeroDivisionError):
        list(run)
    assert not run.result.finished and run.result.steps in (2, 3) and run.result.path.is_dir()


def test_no_data_is_not_the_sample(tiny):
    with pytest.raises(SproutError, match="not NoneType"):
        finetune(tiny, None)


def test_a_run_leaves_no_worker_thread_behind(tiny, threads):
    close_workers()  # those of trainers that other tests ran without a `Run`
    sprout("sft", model_name_or_path=tiny, max_steps=1, output_dir="out", micro_batch_tokens=64)
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("sprout-worker")] == []
