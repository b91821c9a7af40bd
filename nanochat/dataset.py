"""Download ClimbMix, nanochat's pretraining text: the first n shards and the validation shard."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nanochat.data import shards
from nanochat.errors import UserError, command
from nanochat.flags import Parser, positive, positive_or_all

REPOSITORY = "karpathy/climbmix-400b-shuffle"
VALIDATION_SHARD = 6542
TRIES = 5


def missing_shards(num_files: int) -> list[Path]:
    folder = shards.write_dir()
    if shards.read_origin(folder) is not None:
        raise UserError(
            f"{folder} holds imported text, which ClimbMix would be mixed into. "
            "Set NANOCHAT_BASE_DIR to another folder."
        )
    n = VALIDATION_SHARD if num_files == -1 else min(num_files, VALIDATION_SHARD)
    paths = [folder / shards.shard_name(index) for index in (VALIDATION_SHARD, *range(n))]
    return [path for path in paths if not path.exists()]


def download(path: Path) -> None:
    """The hub's client takes a lock, writes to a temporary file and checks its size."""
    from huggingface_hub import hf_hub_download

    for attempt in range(1, TRIES + 1):
        try:
            hf_hub_download(REPOSITORY, path.name, repo_type="dataset", local_dir=path.parent)
            return
        except Exception as error:  # which types it raises depends on the client's HTTP library
            status = getattr(getattr(error, "response", None), "status_code", None)
            if attempt == TRIES or status in (401, 403, 404):
                raise UserError(
                    f"Could not download {path.name} of {REPOSITORY}: {str(error).strip().partition(chr(10))[0]}\n"
                    "Check the connection and run this again, or bring your own text with data_import."
                ) from error
            time.sleep(2 ** (attempt - 1))


def build_parser() -> Parser:
    parser = Parser("dataset", __doc__)
    parser.add_argument("-n", "--num-files", type=positive_or_all, default=-1, help="training shards; -1 is all")
    parser.add_argument("-w", "--num-workers", type=positive, default=4, help="downloads at once")
    return parser


@command
def main(argv: list[str] | None) -> None:
    args = build_parser().parse(argv)
    paths = missing_shards(args.num_files)
    print(f"Downloading {len(paths)} shard(s) to {shards.write_dir()}", flush=True)
    with ThreadPoolExecutor(args.num_workers) as pool:
        list(pool.map(download, paths))


if __name__ == "__main__":
    main()
