"""A repository on the Hub. An upload replaces or deletes only what an earlier one can be shown to have written."""

import json
import logging
import tempfile
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

from sprout_hf.errors import SproutError, blame
from sprout_hf.outputs import WRITTEN_FILE, hashes_of
from sprout_hf.storage import FORMAT_VERSION, Json, sha256_of

logger = logging.getLogger(__name__)

CARD = "README.md"
MANIFEST = "checkpoint.json"  # in each checkpoint: its run's record, and the hash of each file


class Remote:
    def __init__(
        self,
        repo: str,
        repo_type: str = "model",
        private: bool = True,
        token: str | None = None,
        revision: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """With `overwrite`, it also replaces files that others wrote."""
        if not (token := token or get_token()):
            raise SproutError("no Hub token: run `hf auth login`, or set HF_TOKEN")
        self.api, self.private, self.overwrite = HfApi(token=token), private, overwrite
        self.repo_type, self.revision = repo_type, revision
        with blame(f"cannot ask the Hub whose {repo} would be"):
            self.repo = repo if "/" in repo else f"{self.api.whoami()['name']}/{repo}"

    def __str__(self) -> str:
        return f"the {'private' if self.private else 'public'} repository {self.repo}"

    def files(self) -> dict[str, RepoFile]:
        """Those that it has now. It refuses a repository that is more or less private than was asked for."""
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
            return {own.path: own for own in tree if isinstance(own, RepoFile)}
        except (RepositoryNotFoundError, RevisionNotFoundError, EntryNotFoundError):
            return {}

    def require_write_access(self) -> None:
        """Create the repository if need be, and ask the Hub how it would take a file, as each commit first does."""
        self._create()
        probe = CommitOperationAdd(WRITTEN_FILE, b"{}")
        self.api.preupload_lfs_files(self.repo, [probe], repo_type=self.repo_type, revision=self.revision)

    def hashes(self) -> dict[str, str | None]:
        """Those of the files that the package uploaded, and that are still there."""
        files = self.files()
        return {name: digest for name, digest in self._written(files, WRITTEN_FILE).items() if name in files}

    def checkpoints(self) -> dict[str, str | None]:
        """The folder of each checkpoint that the package uploaded, with the id of its run."""
        manifests = _matching(self.files(), [f"*/{MANIFEST}"])
        return {name.rpartition("/")[0]: self.read_json(name).get("run", {}).get("id") for name in manifests}

    def edited_card(self) -> str:
        """The text of its card, unless that is the very one that the package uploaded."""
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
        """One commit, whose address it returns.

        It deletes our files that match `outdated`, and those of `checkpoints`. Any files that match `hiding` would be
        loaded in place of the new ones, so they go too.
        """
        new, files = hashes_of(folder), self.files()
        written = self._written(files, WRITTEN_FILE)
        if CARD in new and CARD in files and not self.overwrite and not self._is_ours(files[CARD], written, new):
            logger.warning("Note: %s keeps its card, which is not the one that was uploaded.", self.repo)
            del new[CARD]
        self._require_ours([name for name in files if name in new or _matching([name], hiding)], files, written, new)
        stale = [name for name in _matching(files, [*outdated, *hiding]) if name not in new]
        stale = [
            name
            for name in stale
            if _matching([name], hiding) or self._is_ours(files[name], written) or (name == CARD and self.overwrite)
        ]
        for place in checkpoints:
            stale += [name for name in self._written(files, f"{place}/{MANIFEST}") if name in files]
        if stale:
            logger.info("Removing %d outdated files from %s; they stay in its history.", len(stale), self.repo)
        kept = {name: digest for name, digest in written.items() if digest and name in files and name not in stale}
        listing = json.dumps({"format_version": FORMAT_VERSION, "files": kept | new}, indent=2).encode()
        return self._commit({name: folder / name for name in new} | {WRITTEN_FILE: listing}, stale)

    def upload_sealed(self, folder: Path, place: str, seal: str) -> str:
        """For a folder that lists its own files in `seal`. It takes the place of an earlier one."""
        new, files = {f"{place}/{name}": folder / name for name in hashes_of(folder)}, self.files()
        written = self._written(files, f"{place}/{seal}")
        self._require_ours([name for name in new if name in files], files, written)
        stale = [name for name in files if name not in new and self._is_ours(files[name], written)]
        return self._commit(new, stale)

    def _create(self) -> None:
        self.api.create_repo(self.repo, repo_type=self.repo_type, private=self.private, exist_ok=True)
        if self.revision:
            self.api.create_branch(self.repo, repo_type=self.repo_type, branch=self.revision, exist_ok=True)

    def _commit(self, new: Mapping[str, Path | bytes], stale: list[str]) -> str:
        self._create()
        operations: list = [*map(CommitOperationDelete, stale), *(CommitOperationAdd(*own) for own in new.items())]
        where: dict = {"repo_type": self.repo_type, "revision": self.revision}
        return self.api.create_commit(self.repo, operations, commit_message="Upload with sprout-hf", **where).commit_url

    def _written(self, files: Mapping[str, RepoFile], listing: str) -> dict[str, str | None]:
        """The hash of each file that `listing` says the package uploaded. The listing itself has None."""
        listed = self.read_json(listing).get("files", {}) if listing in files else {}
        place = listing.removesuffix(Path(listing).name)
        return {place + name: digest for name, digest in listed.items()} | {listing: None} if listed else {}

    def _is_ours(self, file: RepoFile, written: Mapping[str, str | None], new: Mapping[str, str] | None = None) -> bool:
        """Or the same as the `new` one, so that nothing is lost."""
        if file.path in written and written[file.path] is None:
            return True
        if not (known := {written.get(file.path), (new or {}).get(file.path)} - {None}):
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
        if foreign := [name for name in names if not self.overwrite and not self._is_ours(files[name], written, new)]:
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
