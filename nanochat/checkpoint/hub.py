"""Models on the Hugging Face hub. Each file is downloaded once, to hub/<owner>--<name>/ in the base directory."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from nanochat.common import downloads, units
from nanochat.common.errors import UserError, say
from nanochat.common.files import base_dir, write_json

LISTING = "listing.json"
NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
ANNOUNCED_BYTES = 10**8  # a download from this size on is named before it starts


def root_dir() -> Path:
    return base_dir() / "hub"


def folder_of(name: str) -> Path:
    return root_dir() / name.replace("/", "--")


@dataclass(frozen=True)
class Repository:
    """As it was when it was first named. All files come from that commit, so that they belong together."""

    name: str
    commit: str
    sizes: dict[str, int]  # of the files at its top level, in bytes

    @property
    def folder(self) -> Path:
        return folder_of(self.name)

    def disk_bytes(self) -> int:
        return sum(size for name, size in self.sizes.items() if (self.folder / name).exists())

    def remember(self) -> None:
        """From now on, `look_up` does not ask the hub."""
        if not (self.folder / LISTING).exists():
            write_json(self.folder / LISTING, asdict(self))

    def missing_bytes(self, file_name: str) -> int:
        return 0 if (self.folder / file_name).exists() else self.sizes.get(file_name, 0)

    def fetch(self, file_name: str) -> None:
        """The hub's client goes on where a transfer broke, and gives the file its name only once it is whole."""
        if not self.missing_bytes(file_name):
            return
        from huggingface_hub import hf_hub_download

        def attempt() -> None:
            hf_hub_download(self.name, file_name, revision=self.commit, local_dir=self.folder)

        with FileLock(self.folder / "download.lock"):
            n_bytes = self.missing_bytes(file_name)  # none, if another process fetched it while this one waited
            if n_bytes >= ANNOUNCED_BYTES:
                say(f"Downloading {units.size(n_bytes)} of {self.name} to {self.folder}")
            if n_bytes:
                downloads.retry(attempt, f"{file_name} of {self.name}", "put its files in a folder and name that")


def downloaded() -> list[Repository]:
    return [_read_listing(path) for path in sorted(root_dir().glob(f"*/{LISTING}"))]


def look_up(name: str) -> Repository:
    path = folder_of(name) / LISTING
    return _read_listing(path) if path.exists() else _ask_the_hub(name)


def _read_listing(path: Path) -> Repository:
    try:
        return Repository(**json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged. Delete its folder, and the model will be downloaded again.") from error


def _ask_the_hub(name: str) -> Repository:
    """The repository's newest commit, and the sizes of its files. Nothing is downloaded."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def attempt() -> Repository:
        api = HfApi()
        commit = str(api.model_info(name, timeout=downloads.TIMEOUT).sha)
        entries = api.list_repo_tree(name, revision=commit)
        return Repository(name, commit, {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)})

    try:
        return downloads.within_rate_limit(attempt, name)
    except UserError:
        raise
    except Exception as error:  # which types it raises depends on the client's HTTP library
        if downloads.hub_refusal(error):
            raise UserError(f"The hub limits requests. {downloads.TOKEN_ADVICE}, or try again later.") from error
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is no folder, and the hub did not give it ({cause}). "
            "Check the name and the connection. For a private repository, set HF_TOKEN."
        ) from error
