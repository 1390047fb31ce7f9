import json
import os
import re
import shlex
import shutil
import uuid
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
import transformers
from families import save_family
from helpers import WITHOUT_PACKAGE, logits_of, losses, python, same_weights, sprout, uneven_rows, user, write_jsonl
from huggingface_hub import ModelCard, constants
from loopback_hub import NARROW_TOKEN, READ_TOKEN, TOKEN, Hub
from peft import PeftModel
from shop import shop_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from sprout_hf.storage import WRITTEN_FILE


@pytest.fixture
def hub(monkeypatch):
    """A server of our own, with the client of this process and of its children pointed at it."""
    server = Hub()
    for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN, "NO_PROXY": "*"}.items():
        monkeypatch.setenv(name, value)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", server.url)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def repo():
    return f"me/m{uuid.uuid4().hex[:8]}"  # a new name each time, since downloads are cached


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


@pytest.mark.long
def test_a_pushed_run_is_clean_and_loads_without_the_package(hub, repo, tuned):
    shutil.copytree(tuned, "run")
    Path("run/notes.txt").write_text("private")
    sprout("push", "run", repo)
    files = hub.repos[repo]
    assert not [name for name in files if "/" in name or name.endswith((".bin", ".pt", ".txt"))]
    assert not [name for name, content in files.items() if str(tuned.parent.parent).encode() in content]
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.pipeline_tag, card.data.license) == (
        "transformers",
        "text-generation",
        "unknown",
    )
    assert f"{losses(tuned)[-1]['eval_loss']:.4f}" in card.text

    code = snippet(card.text).split("\n", 1)[1].replace(f"{repo}')", f"{repo}', trust_remote_code=True)")
    assert "Beep" in python(WITHOUT_PACKAGE + "import torch; torch.manual_seed(0)\n" + code)


def test_the_local_cards_snippet_loads_what_was_trained(adapter, tuned, monkeypatch):
    monkeypatch.chdir(adapter)
    exec(snippet(Path("README.md").read_text()), names := {})
    base = AutoModelForCausalLM.from_pretrained(tuned)
    assert not torch.allclose(logits_of(names["model"]), logits_of(base), atol=1e-2)
    torch.testing.assert_close(logits_of(names["model"]), logits_of(PeftModel.from_pretrained(base, adapter)))


def test_an_adapter_with_a_local_base_gets_a_choice(hub, repo, tuned, adapter, refused, capsys):
    message = refused("push", adapter, repo)
    assert "--base_model" in message and "--merge" in message and not hub.repos
    sprout("push", tuned, f"{repo}-base")
    sprout("push", adapter, repo, base_model=f"{repo}-base")
    sprout("push", adapter, f"{repo}-merged", merge=True)
    assert json.loads(hub.repos[repo]["adapter_config.json"])["base_model_name_or_path"] == f"{repo}-base"
    assert ModelCard(hub.repos[repo]["README.md"].decode()).data.base_model == f"{repo}-base"
    assert not [name for name, content in hub.repos[repo].items() if str(tuned.parent).encode() in content]
    stories = []
    for model in (adapter, repo, f"{repo}-merged"):
        capsys.readouterr()
        sprout("generate", model, seed=1, max_new_tokens=30)
        stories.append(capsys.readouterr().out)
    assert stories[0] == stories[1] == stories[2]


def test_a_missing_token_and_a_server_error(hub, repo, tuned, refused, monkeypatch):
    hub.failing = True
    assert "500" in refused("push", tuned, repo)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", os.devnull)
    assert "no Hub token" in refused("push", tuned, repo)


@pytest.mark.parametrize("private", [True, False])
def test_a_failed_upload_spares_the_run_and_its_retry_repeats_every_choice(hub, repo, tiny, capsys, private):
    flags = {"model_name_or_path": tiny, "max_steps": 4, "save_steps": 2, "use_peft": True}
    sprout("sft", output_dir="plain", **flags)
    flags |= {"hub_private_repo": str(private), "hub_base_model": "me/base", "hub_revision": "trial"}
    hub.failing = True
    with pytest.raises(SystemExit, match="2"):
        sprout("sft", output_dir="my run", push_to_hub=True, hub_model_id=repo, **flags)
    assert same_weights("plain", "my run")
    hub.failing, hub.repos, hub.private = False, {}, set()
    sprout(*shlex.split(capsys.readouterr().err.rpartition("To try again: sprout ")[2]))
    assert (repo in hub.private, hub.branches) == (private, ["trial"])
    assert json.loads(hub.repos[repo]["adapter_config.json"])["base_model_name_or_path"] == "me/base"


def test_a_pause_whose_checkpoint_did_not_arrive_is_a_failure_and_a_finished_run_still_uploads(hub, repo, tiny):
    flags = {"model_name_or_path": tiny, "max_steps": 2, "output_dir": "out", "resume": True}
    hub.failing = True
    with pytest.raises(SystemExit, match="2"):
        sprout("sft", push_to_hub=True, hub_model_id=repo, stop_after=1, **flags)
    sprout("sft", **flags)
    hub.failing = False
    sprout("sft", push_to_hub=True, hub_model_id=repo, **flags)
    assert hub.repos[repo]["model.safetensors"] == Path("out/model.safetensors").read_bytes()


@pytest.mark.parametrize("token", [READ_TOKEN, NARROW_TOKEN, "hf_expired"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_token_that_cannot_write_is_refused_before_training(hub, repo, tiny, refused, token, exists):
    if exists:
        hub.repos[repo], hub.private = {}, {repo}
    flags = {"model_name_or_path": tiny, "max_steps": 1, "output_dir": "out", "hub_token": token}
    assert "token" in refused("sft", push_to_hub=True, hub_model_id=repo, **flags) and not Path("out").exists()


def test_everything_is_private_unless_the_user_asks(hub, repo, tiny, refused, capsys):
    sprout("prepare", write_jsonl("rows.jsonl", uneven_rows(4)), out="data")
    Path("trl.yaml").write_text("hub_private_repo: null")
    sprout("push", tiny, f"{repo}-model")
    sprout("push", "data", f"{repo}-data")
    sprout("sft", config="trl.yaml", model_name_or_path=tiny, max_steps=1, push_to_hub=True, hub_model_id=repo)
    assert hub.private == hub.repos.keys() == {repo, f"{repo}-model", f"datasets/{repo}-data"}
    assert capsys.readouterr().out.count("Uploaded to the private repository") == 3
    assert "its earlier uploads" in refused("push", tiny, f"{repo}-model", public=True)
    hub.repos["me/open"] = {}
    assert "--public" in refused("push", tiny, "me/open") and not hub.repos["me/open"]


@pytest.mark.parametrize("merge", [{}, {"merge": True}])
def test_a_pulled_model_has_its_task(hub, repo, labeller, merge, capsys):
    flags = {"dataset_name": labeller.with_name("data.csv"), "columns": "prompt=Thing,completion=Kind", "max_steps": 1}
    sprout("sft", model_name_or_path=labeller, system="A secret.", output_dir="run", **flags)
    sprout("push", "run", repo, public=True, **merge)
    assert "your whole system prompt ('A secret.')" in capsys.readouterr().err
    Path("in.csv").write_text("Question,Thing\nThe rose 1,The cat 0\nThe cat 0,The rose 1\n")
    for model, out in (("run", "local.csv"), (repo, "pulled.csv")):
        sprout("predict", model, "in.csv", out=out)
    assert "prompt=Thing" in capsys.readouterr().err and Path("pulled.csv").read_text() == Path("local.csv").read_text()
    assert "A secret." in AutoTokenizer.from_pretrained(repo).apply_chat_template([user("Hi")], tokenize=False)


def test_a_public_push_lists_the_users_text_that_goes_out(hub, repo, labeller, capsys):
    sprout("push", labeller, repo, public=True)
    output = capsys.readouterr()
    assert "the public repository" in output.out and not hub.private
    assert all(text in output.err for text in ("'=thing', 'animal', 'plant'", "'Thing', 'Kind'", "'data.csv'"))
    assert not [name for name in ("README.md", "run.json") if b"The cat" in hub.repos[repo][name]]
    flags = {"dataset_name": labeller.with_name("data.csv"), "columns": "prompt=Thing,completion=Kind", "max_steps": 1}
    sprout("sft", model_name_or_path=labeller, push_to_hub=True, hub_model_id="me/b", hub_private_repo="false", **flags)
    assert "'animal'" in capsys.readouterr().err and not hub.private
    sprout("prepare", write_jsonl("rows.jsonl", uneven_rows(4)), out="data")
    sprout("push", "data", repo, public=True)
    assert "every row" in capsys.readouterr().err


@pytest.mark.parametrize("iterations", [1, 2])
def test_grpo_uploads_no_prompt_and_resumes_from_the_hub(hub, repo, tuned, iterations):
    flags = {"model_name_or_path": tuned, "max_steps": 4, "num_iterations": iterations, "max_completion_length": 8}
    flags |= {"per_device_train_batch_size": 4, "num_generations": 4, "validation_fraction": 0, "learning_rate": 1e-3}
    sprout("grpo", output_dir="plain", **flags)
    flags |= {"push_to_hub": True, "hub_model_id": repo, "resume": True}
    sprout("grpo", output_dir="here", stop_after=1, **flags)
    tensors = [name for name in hub.repos[repo] if name.endswith(".safetensors")]
    assert tensors == ["last-checkpoint/model.safetensors"] and list(Path("here").glob("*/rollouts_0.*"))
    sprout("grpo", output_dir="there", **flags)
    assert not [name for name, content in hub.repos[repo].items() if b"Words: robot" in content]
    assert same_weights("plain", "there") == (iterations == 1) and losses("there")[-1]["step"] == 4


@pytest.mark.parametrize("first", [{"stop_after": 1}, {"hub_strategy": "end"}, {"hub_strategy": "every_save"}])
def test_a_new_run_is_refused_where_another_is(hub, repo, tiny, refused, first):
    flags = {"model_name_or_path": tiny, "max_steps": 2, "push_to_hub": True, "hub_model_id": repo}
    sprout("sft", output_dir="first", **flags, **first)
    before = dict(hub.repos[repo])
    assert "holds another run" in refused("sft", output_dir="second", **flags)
    assert hub.repos[repo] == before and not Path("second").exists()
    sprout("sft", output_dir="first", resume=True, **flags)


def test_a_resumed_run_does_not_replace_a_model_that_was_pushed(hub, repo, tiny, refused):
    flags = {"model_name_or_path": tiny, "max_steps": 2, "output_dir": "run"}
    sprout("sft", stop_after=1, **flags)
    sprout("push", tiny, repo)
    before = dict(hub.repos[repo])
    assert "holds another run" in refused("sft", resume=True, push_to_hub=True, hub_model_id=repo, **flags)
    assert hub.repos[repo] == before


def test_a_repository_describes_one_model(hub, repo, tiny, refused):
    sprout("sft", model_name_or_path=tiny, max_steps=1, output_dir="first", push_to_hub=True, hub_model_id=repo)
    for name in ("first", tiny):
        sprout("export", name, f"{Path(name).name}-gguf", format="gguf")
    assert "holds another model" in refused("push", "tiny-gguf", repo)
    sprout("push", "first-gguf", repo)
    sprout("push", "first", repo)
    assert {"model.gguf", "Modelfile", "README.md", "last-checkpoint/optimizer.pt"} <= hub.repos[repo].keys()
    card = hub.repos[repo]["README.md"]
    hub.repos[repo]["README.md"] += b"Thanks to all."
    assert "another model's results" in refused("push", tiny, repo)
    hub.repos[repo]["README.md"] = card
    sprout("push", tiny, repo)
    assert hub.repos[repo].keys() == {WRITTEN_FILE, *(path.name for path in tiny.iterdir())}


@pytest.mark.parametrize("lora", [{}, {"use_peft": True, "hub_base_model": "me/base"}])
def test_a_run_resumes_from_the_hub_in_another_folder(hub, repo, tiny, lora):
    flags = {"model_name_or_path": tiny, "max_steps": 5, **lora}
    sprout("sft", output_dir="plain", **flags)
    flags |= {"push_to_hub": True, "hub_model_id": repo, "resume": True}
    sprout("sft", output_dir="here", stop_after=3, **flags)
    assert all(name.startswith("last-checkpoint/") for name in hub.repos[repo])
    sprout("sft", output_dir="there", stop_after=2, **flags)
    assert same_weights("plain", "there") and losses("plain") == losses("there")
    assert "README.md" in hub.repos[repo]
    assert not [name for name, content in hub.repos[repo].items() if str(tiny.parent).encode() in content]


@pytest.mark.parametrize(
    ("strategy", "places"),
    [("end", [""]), ("every_save", ["", "", ""]), ("all_checkpoints", ["checkpoint-1", "checkpoint-2", ""])],
)
def test_hub_strategy(hub, repo, tiny, strategy, places):
    flags = {"push_to_hub": True, "hub_model_id": repo, "hub_strategy": strategy, "hub_always_push": True}
    sprout("sft", model_name_or_path=tiny, output_dir="out", max_steps=2, save_steps=1, **flags)
    assert [os.path.commonpath(paths) for _, paths in hub.commits] == places
    assert hub.repos[repo]["model.safetensors"] == Path("out/model.safetensors").read_bytes()


def test_a_push_deletes_only_what_it_replaces(hub, repo, tiny, tuned, adapter, refused):
    sprout("push", tuned, repo)
    hub.repos[repo] |= {"notes.txt": b"mine", "README.md": b"My own card."}
    model = dict(hub.repos[repo])
    sprout("export", tuned, "gguf", format="gguf")
    sprout("push", "gguf", repo)
    assert {name for name in hub.repos[repo] if hub.repos[repo][name] != model.get(name)} == {
        "model.gguf",
        "model.request.json",
        "Modelfile",
        "exported_from.json",
        WRITTEN_FILE,
    }
    assert model.keys() < hub.repos[repo].keys()
    assert "holds a whole model" in refused("push", adapter, repo, base_model="me/base")
    sprout("push", tiny, repo)
    assert model.keys() - hub.repos[repo].keys() == {
        "run.json",
        "task.json",
        "metrics.jsonl",
    }  # the other weights had them
    assert hub.repos[repo]["README.md"] == b"My own card."


def test_another_tools_model_is_replaced_only_when_asked(hub, repo, tiny, refused):
    hub.repos[repo] = dict(theirs := {"config.json": b"{}", "model.safetensors": b"theirs"})
    hub.private.add(repo)
    assert "did not upload" in refused("push", tiny, repo)
    flags = {"model_name_or_path": tiny, "output_dir": "out", "push_to_hub": True, "hub_model_id": repo}
    assert "did not upload" in refused("sft", **flags) and hub.repos[repo] == theirs and not Path("out").exists()
    sprout("push", tiny, repo, overwrite=True)
    assert hub.repos[repo]["model.safetensors"] == (tiny / "model.safetensors").read_bytes()


def test_private_never_goes_to_a_public_repository(hub, repo, tiny, refused):
    hub.repos[repo] = {}
    assert "is public" in refused("push", tiny, repo, private=True)
    flags = {"model_name_or_path": tiny, "push_to_hub": True, "hub_model_id": repo, "hub_private_repo": True}
    assert "is public" in refused("sft", **flags) and not hub.commits
    sprout("push", tiny, f"{repo}-new", private=True)
    assert hub.private == {f"{repo}-new"}


def test_a_resume_from_the_hub_never_starts_afresh_over_its_checkpoint(hub, repo, tiny, refused, monkeypatch, capsys):
    flags = {"model_name_or_path": tiny, "max_steps": 9, "push_to_hub": True, "resume": True, "stop_after": 2}
    flags |= {"hub_model_id": repo.removeprefix("me/"), "hub_private_repo": True}
    sprout("sft", output_dir="here", **flags)
    sprout("sft", output_dir="there", **flags)
    assert json.loads(hub.repos[repo]["last-checkpoint/checkpoint.json"])["step"] == 4
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "Invalid user token" in refused("sft", output_dir="expired", **flags | {"hub_model_id": repo})
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", os.devnull)
    assert "no Hub token" in refused("sft", output_dir="nowhere", **flags)
    assert len(hub.commits) == 2


def test_the_licence_is_settled_before_training(hub, repo, tiny, refused):
    flags = {"model_name_or_path": tiny, "max_steps": 1, "push_to_hub": True, "hub_model_id": repo, "output_dir": "out"}
    assert "--license mine" in refused("sft", license="mine", **flags) and not Path("out").exists()
    sprout("sft", license="MIT", **flags)
    assert ModelCard(hub.repos[repo]["README.md"].decode()).data.license == "mit"


def test_checkpoints_do_not_flood_the_history(hub, repo, tiny, capsys):
    sprout("sft", model_name_or_path=tiny, max_steps=8, save_steps=1, push_to_hub=True, hub_model_id=repo)
    assert [os.path.commonpath(paths) for _, paths in hub.commits] == ["last-checkpoint", "last-checkpoint", ""]
    assert "stays in the history" in capsys.readouterr().out


def test_an_uncached_model_offline(refused, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "the Hub cannot be reached" in refused("generate", "me/not-cached")


def test_a_dataset_goes_up_and_comes_back(hub, repo):
    sprout("prepare", write_jsonl("rows.jsonl", [*uneven_rows(10), {}]), out="data", validation_fraction=0.2)
    sprout("push", "data", repo)
    assert "dropped.jsonl" not in hub.repos[f"datasets/{repo}"]
    sprout("prepare", repo, out="again")
    first, again = datasets.load_dataset("data"), datasets.load_dataset("again")
    assert [first[split].to_list() for split in first] == [again[split].to_list() for split in first]


def test_convert_by_hub_name(hub, repo, outside):
    hub.repos[repo] = {path.name: path.read_bytes() for path in (outside / "fixtures/bundle-rope").iterdir()}
    sprout("convert", repo, "remote")
    sprout("convert", outside / "fixtures/bundle-rope", "local")
    assert same_weights("remote", "local")


def test_the_pinned_validation_split_is_built_without_the_training_file(hub):
    name = "roneneldan/TinyStoriesInstruct"
    hub.repos[f"datasets/{name}"] = {"TinyStories-Instruct-valid.txt": b"Words: a\nStory: One.\n<|endoftext|>\n"}
    sprout("prepare", name, out="data", split="validation")
    assert datasets.load_dataset("data")["validation"]["words"] == ["a"]
    assert set(hub.revisions) == {"ee050ed1f8720795be342921335e821856a2b42e"}


def test_a_lora_run_with_answer_tokens_is_pushed_as_a_whole_model(hub, repo):
    flags = {"model_name_or_path": save_family("qwen2"), "dataset_name": write_jsonl("a.jsonl", shop_rows("labels"))}
    sprout("sft", use_peft=True, answer_tokens=True, max_steps=2, output_dir="run", push_to_hub=True, hub_model_id=repo,
           hub_base_model="me/base", **flags)  # fmt: skip
    sprout("push", "run", f"{repo}-again")
    for name in (repo, f"{repo}-again"):
        assert "adapter_config.json" not in hub.repos[name]
        pulled, own = (AutoModelForCausalLM.from_pretrained(place).lm_head.weight for place in (name, "run"))
        assert torch.equal(pulled, own) and "no_way" in AutoTokenizer.from_pretrained(name).get_vocab()


@pytest.mark.parametrize("flags", [{}, {"public": True}])
def test_a_page_becomes_a_static_space_that_is_private_unless_asked(hub, repo, labeller, monkeypatch, flags):
    pytest.importorskip("gguf")
    monkeypatch.setattr("sprout_hf.tasks.serving.export.wllama_files", lambda package: {"wllama.wasm": b"any"})
    sprout("export", labeller, "site", format="web")
    exported = {path.relative_to("site").as_posix() for path in Path("site").rglob("*.*")}
    Path("site/customers.csv").write_text("private")
    sprout("push", "site", repo, **flags)
    space = f"spaces/{repo}"
    assert hub.repos[space].keys() == {*exported, WRITTEN_FILE} and hub.sdks[space] == "static"
    assert (space in hub.private) != bool(flags) and b"sdk: static" in hub.repos[space]["README.md"]

    Path("site/index.html").write_text("new")
    sprout("push", "site", repo, **flags)
    assert hub.repos[space]["index.html"] == b"new"
