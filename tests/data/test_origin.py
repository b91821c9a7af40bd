"""An import is known by its text and the shares of it, and by nothing else."""

import pytest

from nanochat.common.errors import UserError
from nanochat.common.files import write_json
from nanochat.data import importer, shards


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x/a", "x/b", "y/c"):
        write_json(tmp_path / f"{name}.json", [{"text": f"{name} {number}"} for number in range(20)])


def origin(paths, weights=None, limit=None):
    sources, _ = importer.list_sources(paths.split())
    return importer.describe(sources, "text", 6000, limit, importer.list_parts(paths.split(), weights))


def store(described, without=()):
    stored = {key: value for key, value in described.items() if key not in without}
    write_json(shards.write_dir() / shards.ORIGIN_FILE, {"origin": stored})
    (shards.write_dir() / shards.shard_name(0)).touch()


def is_known(described):
    try:
        return importer.is_imported(described)
    except UserError:
        return False


@pytest.mark.parametrize("without", [(), ("parts",)])
def test_the_order_of_files_does_not_count(tmp_path, without):
    store(origin("x y"), without)
    assert is_known(origin("y x"))
    (tmp_path / "x/a.json").rename(tmp_path / "x/z.json")
    assert is_known(origin("x y"))
    assert not is_known(origin("x"))
    assert not is_known(origin("x y", [1, 1]))


def test_it_does_where_only_the_first_documents_are_read():
    store(origin("x y", limit=10))
    assert is_known(origin("x y", limit=10))
    assert not is_known(origin("y x", limit=10))


def test_each_file_is_known_with_its_share(tmp_path):
    store(origin("x y", [1, 3]))
    assert is_known(origin("y x", [0.3, 0.1]))
    assert not is_known(origin("y x", [1, 3]))
    assert not is_known(origin("x y"))
    (tmp_path / "x/b.json").rename(tmp_path / "y/b.json")
    assert not is_known(origin("x y", [1, 3]))


def test_a_mixture_that_recorded_no_parts_is_still_known():
    store(origin("x y", [1, 3]), without=["parts"])
    assert is_known(origin("x y", [25, 75]))
    assert not is_known(origin("y x", [1, 3]))
    assert not is_known(origin("x y", [3, 1]))
