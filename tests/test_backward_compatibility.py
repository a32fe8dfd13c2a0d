"""Models, runs and result directories of earlier releases. released/make_*.py wrote them."""

import json
import subprocess
import tarfile
from contextlib import nullcontext
from pathlib import Path

import chex
import numpy as np
import pytest
import tifffile
from helpers import read_csv_rows, read_summary_counts, save_tiff, simulate_culture

import ranca_jax
from ranca_jax import RancaError
from ranca_jax.io.fingerprints import compute_file_digest, compute_stat_fingerprint, walk_files
from ranca_jax.model import METHOD_VERSION

TESTS_DIRECTORY = Path(__file__).parent
BLOCK_SHAPE = (8, 64, 32)
OPTIONS_0_1_0 = {"channel": 0, "markers": ["1"], "regions": "atlas.tif", "outlines": ["qupath"]}
OPTIONS_0_2_0 = {"channel": 0, "markers": ["1"], "regions": "atlas.tif", "samples": "samples.csv"}
HAS_METHOD_OF_0_2_0 = METHOD_VERSION == 8


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract_release(release):
    """Extract a release's archive to the current directory, and return its counts by image."""
    with tarfile.open(TESTS_DIRECTORY / f"released/{release}.tar.gz") as archive:
        archive.extractall(filter="data")
    if release == "0.1.0":
        return {row["name"]: row["count"] for row in json.loads(Path("rows.json").read_text())}
    return read_expected("counts")


def read_expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def assert_model_round_trips(model):
    ranca_jax.save_model(model, "saved")
    reloaded = ranca_jax.load_model("saved")
    assert reloaded.hash == model.hash
    assert reloaded.provenance == model.provenance


@pytest.mark.parametrize(("release", "name_with_regions"), [("0.1.0", "field"), ("0.2.0", "A01")])
def test_open_results_reads_every_output(release, name_with_regions):
    expected_counts = extract_release(release)
    results = ranca_jax.open_results("results")
    assert {name: image.count for name, image in results.items()} == expected_counts
    for image in results.values():
        assert len(image.table) == image.count == len(np.unique(image.labels[:])) - 1
        assert image.source.shape == image.labels.shape
    region_rows = results[name_with_regions].regions
    assert sum(row["count"] for row in region_rows) == expected_counts[name_with_regions]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_verify_and_measure_accept_old_results(release, caplog):
    expected_counts = extract_release(release)
    assert len(ranca_jax.verify("results", "new_boxes", 10)) > 2
    rows = ranca_jax.measure("results", exclude_border=True)
    assert {row["name"]: row["count"] + row["left_out_border"] for row in rows} == expected_counts
    assert {row["name"]: row["count"] for row in ranca_jax.measure("results")} == expected_counts
    assert "was edited" not in caplog.text


def test_model_of_0_1_0_reproduces_its_labels_and_round_trips():
    extract_release("0.1.0")
    model = ranca_jax.load_model("run")
    labels = ranca_jax.segment(tifffile.imread("images/field.tif")[0], model).labels
    scores = ranca_jax.score([(np.load("run_labels.npy"), labels)])
    assert scores["dice"] > 0.99 and scores["recall"] > 0.9 and scores["true"] > 10
    assert_model_round_trips(model)


def test_shipped_model_of_0_1_0_reproduces_its_labels():
    extract_release("0.1.0")
    Path("shipped").mkdir()
    for name in ("model.json", "weights.npz"):
        command = ["git", "show", f"ef5834b:ranca_jax/shipped/{name}"]
        process = subprocess.run(command, capture_output=True, cwd=TESTS_DIRECTORY)
        if process.returncode:
            pytest.skip("this checkout has no history")
        Path("shipped", name).write_bytes(process.stdout)
    labels = ranca_jax.segment(tifffile.imread("images/field.tif")[0], "shipped").labels
    scores = ranca_jax.score([(tifffile.imread("results/field_labels.tif"), labels)])
    assert scores["f1"] == 1 and scores["dice"] > 0.98


def test_train_returns_finished_run_of_0_1_0_and_refuses_unfinished_one():
    extract_release("0.1.0")
    digest = compute_file_digest(Path())
    assert ranca_jax.train("config.yaml", "run").hash == ranca_jax.load_model("run").hash
    with pytest.raises(RancaError, match=r"release 0\.1\.0 and holds an unfinished run"):
        ranca_jax.train("config.yaml", "half_run")
    assert compute_file_digest(Path()) == digest


def test_segment_files_adds_image_to_results_of_0_1_0_with_its_own_model_hash():
    expected_counts = extract_release("0.1.0")
    label_bytes = Path("results/field_labels.tif").read_bytes()
    save_tiff(Path("images/new.tif"), np.stack([simulate_culture(128, 1)[0]] * 2), "CYX")
    ranca_jax.segment_files("images", "results", "run", **OPTIONS_0_1_0)
    rows = {row["name"]: row for row in read_csv_rows(Path("results/summary.csv"))}
    expected_counts["new"] = int(rows["new"]["count"])
    assert read_summary_counts(Path("results")) == expected_counts
    assert rows["field"]["model"] == rows["volume"]["model"] != rows["new"]["model"]
    assert Path("results/field_labels.tif").read_bytes() == label_bytes


def test_segment_files_refuses_and_keeps_unfinished_volume_of_0_1_0():
    extract_release("0.1.0")
    digest = compute_file_digest(Path("half/.ranca/volume.work"))
    with pytest.raises(RancaError, match=r"unfinished result for volume .* release 0\.1\.0"):
        ranca_jax.segment_files("volume.tif", "half", block=BLOCK_SHAPE)
    assert compute_file_digest(Path("half/.ranca/volume.work")) == digest


def test_model_of_0_2_0_reproduces_its_labels_and_round_trips():
    extract_release("0.2.0")
    model = ranca_jax.load_model("model")
    if HAS_METHOD_OF_0_2_0:  # result directories identify their model by this hash
        assert model.hash == read_expected("model_hash")
    labels = ranca_jax.segment(tifffile.imread("plate/A01.tif")[0], model).labels
    assert ranca_jax.score([(tifffile.imread("results/A01_labels.tif"), labels)])["dice"] > 0.9
    assert_model_round_trips(model)


@pytest.mark.parametrize(("run_name", "expected_steps"), [("run", []), ("half_run", [3, 4])])
def test_train_resumes_run_of_0_2_0_from_its_checkpoint(run_name, expected_steps):
    extract_release("0.2.0")
    expected_networks = ranca_jax.load_model("run").networks
    steps = []
    model = ranca_jax.train("run.yaml", run_name, lambda task, done, total: steps.append(done))
    assert steps == expected_steps
    assert model.networks.keys() == expected_networks.keys()
    if not expected_steps:
        for name, weights in model.networks.items():
            chex.assert_trees_all_equal(weights["params"], expected_networks[name]["params"])


def test_segment_files_rewrites_no_output_of_0_2_0(monkeypatch):
    expected_counts = extract_release("0.2.0")
    output_files = [file for path in Path("results").glob("*_*") for file in walk_files(path)]
    fingerprint = compute_stat_fingerprint(output_files)
    monkeypatch.setattr("ranca_jax.blockwise.jobs.segment.SegmentJob.process_block", None)
    ranca_jax.segment_files("plate", "results", "model", **OPTIONS_0_2_0)
    ranca_jax.segment_files("volume.tif", "results", "model", block=BLOCK_SHAPE)
    assert read_summary_counts(Path("results")) == expected_counts
    assert compute_stat_fingerprint(output_files) == fingerprint


def test_compare_reads_markers_and_regions_of_0_2_0():
    extract_release("0.2.0")
    image = ranca_jax.open_results("results")["B01"]
    assert image.summary["condition"] == "drug"
    assert sum(image.table["marker_1_positive"].to_pylist()) == image.summary["marker_1_positive"]
    ranca_jax.compare("results", samples="samples.csv", by="condition", out="comparison")
    rows = read_csv_rows(Path("comparison/tidy.csv"))
    assert {"vehicle", "drug"} <= {cell for row in rows for cell in row.values()}


def test_segment_files_resumes_or_refuses_unfinished_volume_of_0_2_0():
    expected_counts = extract_release("0.2.0")
    block_files = list(walk_files("half/.ranca/volume.work/blocks"))
    fingerprint = compute_stat_fingerprint(block_files)
    refusal = pytest.raises(RancaError, match=r"another release|other settings: model")
    with nullcontext() if HAS_METHOD_OF_0_2_0 else refusal:
        [row] = ranca_jax.segment_files("volume.tif", "half", "model", block=BLOCK_SHAPE)
        # Another processor may round differently from the one that wrote the archive.
        assert row["count"] == pytest.approx(expected_counts["volume"], rel=0.1)
    assert block_files and compute_stat_fingerprint(block_files) == fingerprint


def test_estimate_reads_saved_points_of_0_2_0():
    extract_release("0.2.0")
    expected = read_expected("estimate")
    estimate = ranca_jax.estimate("verified")
    for key in ("count", "low", "high", "found", "precision", "recall", "nuclei_checked"):
        assert estimate[key] == expected[key], key
