"""Downloads from a hub that limits requests, and from a mirror. The waits are noted, and take no time."""

import errno
from types import SimpleNamespace

import pytest

from nanochat import dataset
from nanochat.checkpoint import catalog
from nanochat.common import downloads
from nanochat.common.errors import UserError

SHARD = "shard_00000.parquet"
LIMIT = {"RateLimit": '"resolvers";r=0;t=25', "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300'}


@pytest.fixture
def waits(hub, monkeypatch):
    hub.files = {f"/datasets/{dataset.REPOSITORY}/resolve/main/{SHARD}": b"some text"}
    hub.stand_in(monkeypatch)
    seconds = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.mark.parametrize("headers", [LIMIT, {"Retry-After": "25"}])
def test_a_download_waits_as_long_as_it_is_told(hub, waits, tmp_path, capsys, headers):
    hub.refusals = [headers]
    dataset.download(tmp_path / SHARD)
    assert (tmp_path / SHARD).read_bytes() == b"some text"
    assert waits == [26] and "HF_TOKEN" in capsys.readouterr().err


@pytest.mark.parametrize("headers", [LIMIT, {}, {"Retry-After": "86400"}])
def test_a_limit_that_does_not_end_names_the_token(hub, waits, tmp_path, headers):
    hub.refusals = [headers] * 100
    with pytest.raises(UserError, match="HF_TOKEN"):
        dataset.download(tmp_path / SHARD)
    assert sum(waits) < 100


def test_a_model_on_the_hub_is_not_called_missing(hub, waits):
    hub.refusals = [LIMIT] * 100
    with pytest.raises(UserError, match="limits requests.*HF_TOKEN"):
        catalog.find("someone/model")
    assert waits == [26] * downloads.RATE_LIMIT_WAITS


def test_a_mirrors_etag_is_no_checksum(hub, waits, tmp_path):
    hub.is_mirror = True
    dataset.download(tmp_path / SHARD)
    assert (tmp_path / SHARD).read_bytes() == b"some text" and not waits


def test_the_hubs_checksum_is_one(hub, waits, tmp_path):
    hub.mishaps = ["garble"]
    dataset.download(tmp_path / SHARD)
    assert (tmp_path / SHARD).read_bytes() == b"some text" and len(waits) == 1


def test_a_full_disk_is_not_blamed_on_the_connection(waits):
    def attempt():
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        downloads.retry(attempt, "a file", "give up")
    assert not waits
