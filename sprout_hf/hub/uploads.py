"""Upload a model, adapter or dataset to the Hub.

Each upload lists its files with their hashes, so that a later one replaces or deletes only what this package put there.
"""

import json
import logging
import tempfile
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

from sprout_hf.assets import lasting_name, nano_path, nano_version, stored_nano_version
from sprout_hf.errors import SproutError, as_sprout_error
from sprout_hf.loading.names import RUN_FILE, TASK_FILE, looks_like_hub_id
from sprout_hf.loading.registration import ADAPTER_CONFIG, BASE_RECORD, nano_version_of_adapter
from sprout_hf.storage import FORMAT_VERSION, WRITTEN_FILE, Json, hashes_of, read_json, sha256_of, write_text

logger = logging.getLogger(__name__)

SOURCE_FILE = "exported_from.json"  # it lets a push tell another format of the same model from another model

CARD = "README.md"
REQUEST_FILE = "model.request.json"  # an example of a request to a server that runs model.gguf
MANIFEST = "checkpoint.json"  # in each checkpoint: its run's record, and the hash of each file

MODEL_FILES = f"""README.md config.json generation_config.json model.safetensors model-*.safetensors
    model.safetensors.index.json adapter_model.safetensors {ADAPTER_CONFIG} {BASE_RECORD} tokenizer.json
    tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json merges.txt
    chat_template.jinja configuration_sprout.py modeling_sprout.py tokenization_sprout.py model.gguf Modelfile
    {REQUEST_FILE} {RUN_FILE} {TASK_FILE} metrics.jsonl {SOURCE_FILE}""".split()
# These belong to one set of Transformers weights, and are removed when another is uploaded.
REPLACED_FILES = [name for name in MODEL_FILES if name not in (CARD, "model.gguf", "Modelfile", REQUEST_FILE)]


class HubRepo:
    """A repository on the Hub. Only with `overwrite` does an upload replace files that others wrote."""

    def __init__(
        self,
        repo: str,
        repo_type: str = "model",
        private: bool = True,
        token: str | None = None,
        revision: str | None = None,
        overwrite: bool = False,
    ) -> None:
        token = token or get_token()
        if not token:
            raise SproutError("no Hub token: run `hf auth login`, or set HF_TOKEN")
        self.api, self.private, self.overwrite = HfApi(token=token), private, overwrite
        self.repo_type, self.revision = repo_type, revision
        with as_sprout_error(f"cannot ask the Hub whose {repo} would be"):
            self.repo = repo if "/" in repo else f"{self.api.whoami()['name']}/{repo}"

    def __str__(self) -> str:
        return f"the {'private' if self.private else 'public'} repository {self.repo}"

    def files(self) -> dict[str, RepoFile]:
        """Return the repository's files. Raise if it is public where private was asked for, or the reverse."""
        try:
            is_private = self.api.repo_info(self.repo, repo_type=self.repo_type).private
            if self.private and not is_private:
                raise SproutError(
                    f"{self.repo} exists and is public; choose another name, or to publish there, "
                    "pass --public to `sprout push` or --hub_private_repo false to a recipe"
                )
            if is_private and not self.private:
                raise SproutError(
                    f"{self.repo} exists and is private, and opening it would also publish all its earlier uploads; "
                    "choose another name, or make it public on the Hub first"
                )
            tree = self.api.list_repo_tree(self.repo, recursive=True, repo_type=self.repo_type, revision=self.revision)
            return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        except (RepositoryNotFoundError, RevisionNotFoundError, EntryNotFoundError):
            return {}

    def require_write_access(self) -> None:
        """Create the repository if need be, and test write access with the request that starts every commit."""
        self._create()
        probe = CommitOperationAdd(WRITTEN_FILE, b"{}")
        self.api.preupload_lfs_files(self.repo, [probe], repo_type=self.repo_type, revision=self.revision)

    def hashes(self) -> dict[str, str | None]:
        """Return the hashes of the files that the package uploaded and that are still there."""
        files = self.files()
        return {name: digest for name, digest in self._written(files, WRITTEN_FILE).items() if name in files}

    def checkpoints(self) -> dict[str, str | None]:
        """Return the folder of each checkpoint that the package uploaded, with the id of its run."""
        manifests = _matching(self.files(), [f"*/{MANIFEST}"])
        return {name.rpartition("/")[0]: self.read_json(name).get("run", {}).get("id") for name in manifests}

    def edited_card(self) -> str:
        """Return the text of the card, or "" if there is none or it is the one that the package uploaded."""
        files = self.files()
        if CARD not in files or self._is_ours(files[CARD], self._written(files, WRITTEN_FILE)):
            return ""
        with tempfile.TemporaryDirectory(prefix="sprout-") as scratch:
            return self._download(CARD, scratch).read_text("utf-8", "replace")

    def require_replaceable(self, patterns: Collection[str], listing: str = WRITTEN_FILE) -> None:
        files = self.files()
        self._require_ours(_matching(files, patterns), files, self._written(files, listing))

    def upload(
        self, folder: Path, outdated: Collection[str], hiding: Collection[str] = (), checkpoints: Collection[str] = ()
    ) -> str:
        """Upload `folder` in one commit, and return the commit's URL.

        The commit deletes the package's files that match `outdated` or belong to `checkpoints`. It also deletes any
        files that match `hiding`, since they would be loaded in place of the new ones.
        """
        new, files = hashes_of(folder), self.files()
        written = self._written(files, WRITTEN_FILE)
        if CARD in new and CARD in files and not self.overwrite and not self._is_ours(files[CARD], written, new):
            logger.warning("Note: %s keeps its card, which is not the one that was uploaded.", self.repo)
            del new[CARD]
        self._require_ours([name for name in files if name in new or _matching([name], hiding)], files, written, new)
        candidates = [name for name in _matching(files, [*outdated, *hiding]) if name not in new]
        stale = [
            name
            for name in candidates
            if _matching([name], hiding) or self._is_ours(files[name], written) or (name == CARD and self.overwrite)
        ]
        for place in checkpoints:
            stale += [name for name in self._written(files, f"{place}/{MANIFEST}") if name in files]
        if stale:
            logger.info("Removing %d outdated files from %s; they stay in its history.", len(stale), self.repo)
        kept = {name: digest for name, digest in written.items() if digest and name in files and name not in stale}
        listing = json.dumps({"format_version": FORMAT_VERSION, "files": kept | new}, indent=2).encode()
        return self._commit({name: folder / name for name in new} | {WRITTEN_FILE: listing}, stale)

    def upload_with_manifest(self, folder: Path, place: str, manifest: str) -> str:
        """Upload a folder that lists its own files in `manifest` to `place`, replacing an earlier one there."""
        new, files = {f"{place}/{name}": folder / name for name in hashes_of(folder)}, self.files()
        written = self._written(files, f"{place}/{manifest}")
        self._require_ours([name for name in new if name in files], files, written)
        stale = [name for name in files if name not in new and self._is_ours(files[name], written)]
        return self._commit(new, stale)

    def _create(self) -> None:
        sdk = "static" if self.repo_type == "space" else None
        self.api.create_repo(self.repo, repo_type=self.repo_type, private=self.private, exist_ok=True, space_sdk=sdk)
        if self.revision:
            self.api.create_branch(self.repo, repo_type=self.repo_type, branch=self.revision, exist_ok=True)

    def _commit(self, new: Mapping[str, Path | bytes], stale: list[str]) -> str:
        self._create()
        operations: list = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*item) for item in new.items())]
        where: dict = {"repo_type": self.repo_type, "revision": self.revision}
        return self.api.create_commit(self.repo, operations, commit_message="Upload with sprout-hf", **where).commit_url

    def _written(self, files: Mapping[str, RepoFile], listing: str) -> dict[str, str | None]:
        """Return the hash of each file that `listing` says the package uploaded. The listing itself maps to None."""
        listed = self.read_json(listing).get("files", {}) if listing in files else {}
        if not listed:
            return {}
        place = listing.removesuffix(Path(listing).name)
        return {place + name: digest for name, digest in listed.items()} | {listing: None}

    def _is_ours(self, file: RepoFile, written: Mapping[str, str | None], new: Mapping[str, str] | None = None) -> bool:
        """Return whether `file` is as the package uploaded it, or equals the `new` one, so that nothing is lost."""
        if file.path in written and written[file.path] is None:
            return True
        known = {written.get(file.path), (new or {}).get(file.path)} - {None}
        if not known:
            return False
        with tempfile.TemporaryDirectory(prefix="sprout-") as scratch:
            return (file.lfs.sha256 if file.lfs else sha256_of(self._download(file.path, scratch))) in known

    def _require_ours(
        self,
        names: list[str],
        files: Mapping[str, RepoFile],
        written: Mapping[str, str | None],
        new: Mapping[str, str] | None = None,
    ) -> None:
        foreign = [name for name in names if not self.overwrite and not self._is_ours(files[name], written, new)]
        if foreign:
            raise SproutError(
                f"{self.repo} has a {foreign[0]} that sprout-hf did not upload; "
                "choose another repository, or replace it with `sprout push --overwrite`"
            )

    def read_json(self, name: str) -> Json:
        with tempfile.TemporaryDirectory(prefix="sprout-") as scratch:
            try:
                content = json.loads(self._download(name, scratch).read_bytes())
            except ValueError:
                return {}
        return content if isinstance(content, dict) else {}

    def _download(self, name: str, folder: str) -> Path:
        where: dict = {"repo_type": self.repo_type, "revision": self.revision}
        return Path(self.api.hf_hub_download(self.repo, name, local_dir=folder, **where))


def _matching(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def announce_upload(remote: HubRepo, contents: str) -> None:
    if remote.private:
        logger.info("Whoever you let into %s will be able to read it, with %s.", remote.repo, contents)
    else:
        logger.warning("Anyone will be able to read %s, with %s.", remote.repo, contents)


def require_public_base(base: str, choice: str) -> None:
    """Raise if others could not load the adapter's `base`. `choice` ends the error's advice."""
    if not stored_nano_version(base) and (Path(base).exists() or not looks_like_hub_id(base)):
        raise SproutError(f"the adapter's base exists only here ({base}); push the base and {choice}")


def make_portable(folder: Path, base_model: str | None) -> None:
    """Make an adapter in `folder` name a base that others can load."""
    file = folder / ADAPTER_CONFIG
    if file.is_file():
        config = json.loads(file.read_text("utf-8"))
        base = base_model or config["base_model_name_or_path"]
        version = nano_version_of_adapter(file)
        if version and (not base_model or nano_version(base_model)):
            base = nano_path(version)
        config["base_model_name_or_path"] = lasting_name(base)
        require_public_base(base, "pass --base_model HUB_ID, or pass --merge to upload one merged model")
        write_text(file, json.dumps(config, indent=2))


WEIGHT_FILES = ["*model*.safetensors", "model.gguf"]


def source_weights(folder: Path) -> list[str]:
    """Return the hashes of the weight files that `folder` was exported from, or else of its own."""
    if (folder / SOURCE_FILE).is_file():
        return read_json(folder / SOURCE_FILE)["weights_sha256"]
    return [sha256_of(path) for path in sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern))]
