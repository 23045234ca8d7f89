import multiprocessing
import os
import shutil
import types

import numpy as np
import pytest

from refseg_fast.data import feature_store
from refseg_fast.data.feature_store import FeatureStore

SIZE = 1000


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    monkeypatch.setattr(feature_store, "RESERVED_BYTES", 0)


def parts(name):
    content = np.random.default_rng(list(name.encode())).integers(1, 256, SIZE - 4, np.uint8)
    return [content[:300], content[300:]]


def holds(store, name):
    targets = [np.zeros_like(part) for part in parts(name)]
    found = store.read(name, targets)
    assert not found or all(map(np.array_equal, targets, parts(name)))
    return found


def filled(folder, budget, names, wanted=None):
    store = FeatureStore(folder, budget)
    store.prune(set(names if wanted is None else wanted))
    for name in names:
        store.write(name, parts(name))
    return store


def kept(folder):
    return "".join(sorted(file.stem for file in folder.glob("*.features")))


DAMAGE = {
    "empty": lambda content, other: b"",
    "cut short": lambda content, other: content[:-1],
    "too long": lambda content, other: content + b"\0",
    "a block of zeros": lambda content, other: content[:400] + bytes(100) + content[500:],
    "one bit": lambda content, other: bytes([content[0] ^ 1]) + content[1:],
    "another file": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_missing_until_it_is_written_again(tmp_path, damage):
    store = filled(tmp_path, 3 * SIZE, "ab")
    assert holds(store, "a") and not holds(store, "c")
    file, other = (tmp_path / f"{name}.features" for name in "ab")
    file.write_bytes(DAMAGE[damage](file.read_bytes(), other.read_bytes()))
    assert not holds(store, "a")
    store.write("a", parts("a"))
    assert holds(store, "a")


def test_a_full_store_keeps_what_the_run_will_read_again(tmp_path):
    filled(tmp_path, 3 * SIZE, "abcde")
    assert kept(tmp_path) == "abc"
    filled(tmp_path, 3 * SIZE, "ed", wanted="abcde")
    assert kept(tmp_path) == "abc"


def test_other_runs_files_go_when_room_is_needed_the_longest_unused_first(tmp_path):
    store = filled(tmp_path, 3 * SIZE, "abc")
    for age, name in enumerate("cba", 1):
        os.utime(tmp_path / f"{name}.features", (feature_store.time.time() - 100 * age,) * 2)
    assert holds(store, "a")
    filled(tmp_path, 3 * SIZE, "x", wanted="xyz")
    assert kept(tmp_path) == "acx"


def test_pruning_follows_a_smaller_budget_and_age_and_spares_other_files(tmp_path):
    filled(tmp_path, 9 * SIZE, "abcd")
    (tmp_path / "notes.txt").write_text("mine")
    for name in ("a.features", "b.features", "notes.txt"):
        os.utime(tmp_path / name, (0, 0))
    assert FeatureStore(tmp_path, 9 * SIZE).prune({"a"}) == 9 * SIZE
    assert kept(tmp_path) == "acd"
    FeatureStore(tmp_path, SIZE).prune({"a"})
    assert kept(tmp_path) == "a" and (tmp_path / "notes.txt").exists()


def test_a_run_without_a_budget_neither_shrinks_nor_grows_a_larger_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_store, "DEFAULT_BUDGET", 2 * SIZE)
    filled(tmp_path, None, "abcd")
    assert kept(tmp_path) == "ab"
    filled(tmp_path, 4 * SIZE, "abcd")
    filled(tmp_path, None, "x")
    assert len(kept(tmp_path)) == 4 and "x" in kept(tmp_path)


def test_it_takes_no_more_of_a_disk_than_it_leaves(tmp_path, monkeypatch):
    def usage(_):
        return types.SimpleNamespace(free=(7 - len(kept(tmp_path))) * SIZE)

    monkeypatch.setattr(feature_store, "RESERVED_BYTES", 3 * SIZE)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    filled(tmp_path, 99 * SIZE, "abcde")
    assert kept(tmp_path) == "ab"


@pytest.mark.parametrize("accident", ["removed", "count damaged"])
def test_the_budget_outlives_an_accident(tmp_path, accident):
    store = filled(tmp_path / "store", 3 * SIZE, "ab")
    if accident == "removed":
        shutil.rmtree(store.folder)
    else:
        (store.folder / "bytes").write_bytes(b"\xff" * 40)
    for name in "cdef":
        store.write(name, parts(name))
    assert kept(store.folder) == ("cde" if accident == "removed" else "abc")


def test_processes_share_one_budget(tmp_path):
    names = [[f"{process}-{number}" for number in range(30)] for process in range(3)]
    everything = [name for own in names for name in own]
    writers = [
        multiprocessing.get_context("fork").Process(
            target=filled, args=(tmp_path, 50 * SIZE, own, everything)
        )
        for own in names
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sum(holds(FeatureStore(tmp_path, 0), name) for name in everything) == 50


def test_a_folder_that_cannot_be_written_costs_one_note(tmp_path, capsys):
    (tmp_path / "file").touch()
    store = filled(tmp_path / "file" / "store", 3 * SIZE, "ab")
    assert not holds(store, "a") and "a" not in store
    assert capsys.readouterr().err.count("REFSEG_FAST_CACHE") == 1
