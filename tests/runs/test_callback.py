from pathlib import Path

from sprout_hf.hub.cards import RunCard
from sprout_hf.runs.callback import RunCallback
from sprout_hf.runs.run import Run
from sprout_hf.storage import read_json
from sprout_hf.training import DataArguments, ModelArguments, SFTArguments
from sprout_hf.training.assembly import build_trainer


class Recorder(RunCallback):
    def __init__(self):
        self.events = []

    def describe(self, run):
        return {"colour": "green"}

    def on_begin(self, run, record):
        self.events.append("begin")

    def on_save(self, run, record, folder):
        self.events.append("save")
        (folder / "colour.txt").write_text(record["colour"])

    def on_final_save(self, run, record, folder):
        self.events.append("final save")

    def on_end(self, run, record):
        self.events.append("end")


def test_the_core_trains_without_a_task_and_lets_a_callback_join(tiny):
    args, recorder = SFTArguments(output_dir="out", max_steps=2, eval_strategy="no"), Recorder()
    model_args = ModelArguments(model_name_or_path=str(tiny))
    with Run(args, model_args, [recorder]) as run:
        run.train(*build_trainer(model_args, DataArguments(), args))

    record = read_json(Path("out/run.json"))
    assert recorder.events == ["begin", "save", "save", "final save", "end"]
    assert record["colour"] == "green" and "task" not in record and not Path("out/task.json").exists()
    assert Path("out/colour.txt").read_text() == "green"
    assert "colour.txt" in read_json(Path("out/checkpoint-2/checkpoint.json"))["files"]
    assert Path("out/README.md").read_text("utf-8") == RunCard(record).text()
    assert " by CPO with " in RunCard(record | {"method": "cpo"}).text()
