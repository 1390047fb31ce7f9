import asyncio
import logging
import threading

import pytest
import torch
from helpers import losses, same_weights, sprout, uneven_pairs, write_jsonl

from sprout_hf import SproutError, finetune

SETTINGS = {"epochs": 3, "batch_size": 5, "learning_rate": 1e-2, "validation_fraction": 0.2, "output_dir": "out"}


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert not [thread for thread in set(threading.enumerate()) - before if "tqdm" not in type(thread).__module__]


@pytest.mark.parametrize(("method", "lora"), [("sft", False), ("dpo", True), ("orpo", False)])
def test_it_trains_exactly_as_the_recipe_does(tiny, method, lora, caplog):
    steps, epochs, pairs = [], [], uneven_pairs(10)
    run = finetune(tiny, pairs, method=method, lora=lora, on_progress=steps.append, **SETTINGS)
    with caplog.at_level(logging.INFO, "sprout_hf"):
        for epoch in run:
            epochs.append(epoch)
            assert (
                epoch.model.generate(
                    torch.tensor([[1]], device=epoch.model.device), max_new_tokens=3, do_sample=True
                ).numel()
                > 1
            )
    sprout(
        method,
        model_name_or_path=tiny,
        dataset_name=write_jsonl("a.jsonl", pairs),
        output_dir="recipe",
        use_peft=lora,
        num_train_epochs=3,
        per_device_train_batch_size=5,
        learning_rate=1e-2,
        validation_fraction=0.2,
    )
    assert same_weights(run.result.path, "recipe") and run.result.finished and "epoch 3" in caplog.text
    assert [(step.epoch, step.step, step.total) for step in steps] == [((n + 1) // 2, n, 6) for n in range(1, 7)]
    assert [step.loss for step in steps] == [line["loss"] for line in losses("recipe") if "loss" in line]
    validations = [line["eval_loss"] for line in losses("recipe") if "eval_loss" in line]
    assert [epoch.validation_loss for epoch in epochs] == validations[1:] and run.result.validation_loss == validations[
        -1
    ]


def test_leaving_early_stops_there_and_can_be_resumed(tiny):
    run = finetune(tiny, uneven_pairs(10), **SETTINGS)
    for _ in run:
        break
    assert (run.result.finished, run.result.steps, run.result.path.name) == (False, 2, "checkpoint-2")
    assert [epoch.epoch for epoch in finetune(tiny, uneven_pairs(10), resume=True, **SETTINGS)] == [2, 3]


def test_cancelling_stops_within_a_step(tiny):
    cancel = threading.Event()
    run = finetune(
        tiny, uneven_pairs(10), cancel=cancel, on_progress=lambda p: p.step == 3 and cancel.set(), **SETTINGS
    )
    list(run)
    assert not run.result.finished and run.result.steps <= 4


def test_async_iteration_break_and_task_cancellation(tiny):
    async def main():
        whole = [epoch.epoch async for epoch in finetune(tiny, uneven_pairs(10), **SETTINGS)]
        left = finetune(tiny, uneven_pairs(10), **SETTINGS | {"output_dir": "left"})
        async for _ in left:
            break
        assert whole == [1, 2, 3] and left.result.steps == 2

        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        settings = SETTINGS | {"output_dir": "cancelled", "epochs": 999}
        cancelled = finetune(
            tiny,
            uneven_pairs(10),
            on_progress=lambda p: p.step == 3 and loop.call_soon_threadsafe(task.cancel),
            **settings,
        )
        with pytest.raises(asyncio.CancelledError):
            async for _ in cancelled:
                pass
        assert not cancelled.result.finished

    asyncio.run(main())


def test_errors_reach_the_caller(tiny):
    with pytest.raises(SproutError, match="no setting 'packed', 'rank'"):
        finetune(tiny, [], packed=True, rank=2)
    with pytest.raises(SproutError, match="is empty"):
        list(finetune(tiny, []))
    with pytest.raises(ZeroDivisionError):
        list(finetune(tiny, uneven_pairs(), on_progress=lambda progress: 1 / 0))
