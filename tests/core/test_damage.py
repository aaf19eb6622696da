"""Damaged checkpoints are passed over, and never lead to a silent start from scratch."""

import shutil
from pathlib import Path

import pytest
from pydantic import create_model

import traind
from tests.harness import RANDOM, STORED, assert_same_run
from traind.core import documents
from traind.core.catalog import Catalog, read_manifest
from traind.core.errors import DamageError, UsageError
from traind.core.manifest import verify
from traind.core.store import FolderStore

EVERY_STEP = RANDOM | {"checkpoint.every_steps": 1, "checkpoint.keep_last": 20}


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


HARMS = {
    "missing": Path.unlink,
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-2]),
    "empty": lambda file: file.write_bytes(b""),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b" "),
    "altered": flip,
}
FILES = {
    "manifest": "manifest.json",
    "tensors": "rank-0/batched/*",
    "metadata": "rank-0/.snapshot_metadata",
}


def file_of(checkpoint, kind):
    return next(Path(checkpoint["location"]).glob(FILES[kind]))


@pytest.fixture
def project(make_project, uninterrupted):
    """A copy of a finished run that has a checkpoint for each of its ten steps."""
    project = make_project(EVERY_STEP)
    shutil.copytree(uninterrupted(EVERY_STEP).run_dir, project.run_dir)
    return project


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", FILES)
def test_every_harm_to_every_file_is_found(project, harm, kind):
    newest, store = project.checkpoints()[0], FolderStore(project.store)
    verify(store, read_manifest(store, newest["id"]))
    HARMS[harm](file_of(newest, kind))
    assert (newest["id"] in Catalog(store).damaged) == (kind == "manifest")
    with pytest.raises(DamageError, match=newest["id"]):
        verify(store, read_manifest(store, newest["id"]))


def test_a_resume_goes_back_past_each_damaged_checkpoint_and_says_so(project, uninterrupted):
    harms = [("manifest", "missing"), ("tensors", "altered"), ("tensors", "cut short")]
    harms += [("manifest", "altered"), ("metadata", "altered"), ("tensors", "missing")]
    damaged = project.checkpoints()[: len(harms)]
    for checkpoint, (kind, harm) in zip(damaged, harms, strict=True):
        HARMS[harm](file_of(checkpoint, kind))
    report = project.cli("verify", project.run_dir, expect=1)
    assert (report.count("DAMAGED"), report.count(" ok\n")) == (6, 4)
    assert "is damaged" in project.cli("export", project.run_dir, project.folder / "w.pt", expect=1)

    output = project.run()
    assert "resumed at step 4 " in output
    assert all(f"checkpoint {checkpoint['id']} is damaged" in output for checkpoint in damaged)
    assert all(Path(checkpoint["location"], "damaged.json").exists() for checkpoint in damaged)
    assert project.checkpoint_steps() == list(range(10, 0, -1))
    assert_same_run(project, uninterrupted(EVERY_STEP))
    assert "damaged" not in project.run()


@pytest.mark.parametrize("harm", ["tensors", "manifest", "all"])
def test_with_no_good_checkpoint_the_run_refuses_to_start_until_one_is_mended(
    project, uninterrupted, harm
):
    for checkpoint in project.checkpoints():
        shutil.rmtree(checkpoint["location"]) if harm == "all" else file_of(
            checkpoint, harm
        ).unlink()
    assert "every checkpoint" in project.run("train.max_steps=11", expect=1)
    assert project.take_reads() == []
    original = uninterrupted(EVERY_STEP).store / "checkpoints"
    shutil.copytree(original, project.store / "checkpoints", dirs_exist_ok=True)
    assert "finished at step 10" in project.run()


def test_a_newer_format_is_refused_by_name(project):
    manifest = file_of(project.checkpoints()[0], "manifest")
    manifest.write_text(manifest.read_text().replace('"format_version":2', '"format_version":7'))
    for output in (project.run(expect=2), project.cli("verify", project.run_dir, expect=2)):
        assert "has format version 7" in output
    assert manifest.exists()


def test_an_intact_document_that_is_not_understood_is_no_damage(project):
    store, newest = FolderStore(project.store), project.checkpoints()[0]
    later = create_model("Later", id=(list[int], [1]))
    file_of(newest, "manifest").write_bytes(documents.encode(later()))
    with pytest.raises(UsageError, match=r"is intact, but .* Upgrade traind"):
        Catalog(store)


def test_a_store_that_was_copied_without_its_checkpoints_starts_no_new_run(project):
    for folder in ("checkpoints", "index"):
        shutil.rmtree(project.store / folder)
    assert "is missing, so the run cannot resume" in project.run(expect=1)
    assert len(traind.Client(project.run_dir).history("train/loss").steps) == 10


def test_a_damaged_checkpoint_keeps_the_files_that_it_shares(tmp_path):
    shutil.copytree(STORED / "features/store", tmp_path / "s")
    store = FolderStore(tmp_path / "s")
    catalog = Catalog(store)
    sharing = next(c for c in catalog.checkpoints if any(c.id not in file for file in c.files))
    catalog.found_damaged(sharing.id, "a read went wrong")
    catalog.forget([checkpoint.id for checkpoint in catalog.checkpoints])
    catalog.sweep(generation=99)
    verify(store, read_manifest(store, sharing.id))


def test_a_damaged_metrics_cache_is_rebuilt(project):
    expected = project.histories()["train/loss"]
    for node in (project.run_dir / "nodes").iterdir():
        (node / "metrics.sqlite").write_bytes(b"not a database" * 100)
    project.plant("update-11", "hold")
    daemon = project.start("train.max_steps=12")
    project.wait_until_reached("update-11")
    assert daemon.get("/v1/metrics/history", name="train/loss") == expected


def test_a_lost_manifest_is_noticed_in_an_older_checkpoint_too(project):
    older = project.checkpoints()[4]
    file_of(older, "manifest").unlink()
    assert f"{older['id']}/manifest.json is missing" in project.cli(
        "verify", project.run_dir, expect=1
    )
    assert f"checkpoint {older['id']} is damaged" in project.run("train.max_steps=11")
    assert file_of(older, "tensors").exists()
