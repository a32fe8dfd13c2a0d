"""Tests of the `ranca` command."""

import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from helpers import read_csv_rows, read_summary_counts, save_tiff, simulate_culture

import ranca_jax
from ranca_jax import RancaError, load_model, save_model, segment


@pytest.fixture
def input_directory(tmp_path, culture_image):
    """A directory that contains the single image a.tif."""
    return save_tiff(tmp_path / "in/a.tif", culture_image[0]).parent


def test_importing_cli_does_not_import_jax():
    code = "import sys, ranca_jax.cli.app; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_measure_does_not_import_jax(input_directory, tmp_path, run_cli):
    run_cli("segment", input_directory, "-o", tmp_path / "out")
    command = ["-X", "importtime", "-m", "ranca_jax", "measure", tmp_path / "out", "--expand=2"]
    imports = subprocess.run([sys.executable, *command], check=True, capture_output=True).stderr
    assert b"ranca_jax.blockwise.jobs.measure_markers" in imports
    assert b"jaxlib" not in imports


@pytest.mark.parametrize(
    ("function_name", "command"),
    [
        ("segment_files", "segment in -o out"),
        ("forecast", "segment in -o out --dry-run"),
        ("measure", "measure results"),
        ("suggest", "suggest in -o out"),
        ("compare", "compare results --samples samples.csv --by group -o out"),
        ("verify", "verify results -o out"),
        ("estimate", "estimate checked"),
    ],
)
def test_command_passes_every_parameter_of_its_function(
    function_name, command, run_cli, monkeypatch
):
    signature = inspect.signature(getattr(ranca_jax, function_name))
    passed_names = set()

    def record_call(*arguments, **keywords):
        passed_names.update(signature.bind(*arguments, **keywords).arguments)
        raise RancaError("stop after recording the arguments")

    monkeypatch.setattr(ranca_jax, function_name, record_call)
    run_cli(*command.split())
    assert passed_names == set(signature.parameters)


def test_demo_counts_simulated_nuclei_and_writes_voxel_size(tmp_path, run_cli):
    exit_code, stdout, _ = run_cli("demo", "-o", tmp_path)
    assert exit_code == 0
    true_count = int(stdout.split()[-1])
    assert read_summary_counts(tmp_path)["simulated_tissue"] == pytest.approx(true_count, rel=0.03)
    with tifffile.TiffFile(tmp_path / "simulated_tissue_labels.tif") as file:
        assert file.imagej_metadata["spacing"] == 2.5
        assert file.pages[0].resolution == pytest.approx((1 / 0.75,) * 2)


def test_segment_outputs_equal_api_result(input_directory, culture_image, tmp_path, run_cli):
    assert run_cli("segment", input_directory, "-o", tmp_path / "out", "--probabilities")[0] == 0
    expected = segment(culture_image[0])
    assert (tifffile.imread(tmp_path / "out/a_labels.tif") == expected.labels).all()
    assert list(read_csv_rows(tmp_path / "out/a_nuclei.csv")[0]) == expected.table.column_names
    [row] = read_csv_rows(tmp_path / "out/summary.csv")
    assert (row["image"], int(row["count"])) == ("a.tif", expected.count)
    probabilities = tifffile.imread(tmp_path / "out/a_probabilities.tif")
    np.testing.assert_allclose(probabilities[1] / 255, expected.probabilities[2], atol=1e-6)


def test_segment_reads_unusual_file_names_and_skips_non_images(
    input_directory, culture_image, tmp_path, run_cli
):
    for name in ("B.TIF", "célula [1].tiff", "=SUM(A1).tif"):
        save_tiff(input_directory / name, culture_image[0])
    for name in ("Thumbs.db", ".DS_Store", "._a.tif", "notes.txt"):
        (input_directory / name).write_text("not an image")
    assert run_cli("segment", input_directory, "-o", tmp_path / "out")[0] == 0
    names = {row["image"] for row in read_csv_rows(tmp_path / "out/summary.csv")}
    assert names == {"a.tif", "B.TIF", "célula [1].tiff", "'=SUM(A1).tif"}


@pytest.mark.parametrize("relative_output", ["out", "."])
def test_segment_does_not_read_its_outputs_as_inputs(relative_output, input_directory, run_cli):
    output_directory = input_directory / relative_output
    for options in ([], [], ["--overwrite"]):
        assert run_cli("segment", input_directory, "-o", output_directory, *options)[0] == 0
        assert list(read_summary_counts(output_directory)) == ["a"]


def test_segment_does_not_overwrite_input(input_directory, culture_image, run_cli):
    original = save_tiff(input_directory / "a_labels.tif", culture_image[1]).read_bytes()
    exit_code, _, stderr = run_cli("segment", input_directory, "-o", input_directory, "--overwrite")
    assert exit_code != 0
    assert "is also an input" in stderr
    assert (input_directory / "a_labels.tif").read_bytes() == original


def test_segment_continues_after_truncated_file(input_directory, tmp_path, run_cli):
    shutil.copy(input_directory / "a.tif", input_directory / "c.tif")
    (input_directory / "b.tif").write_bytes((input_directory / "a.tif").read_bytes()[:5000])
    exit_code, stdout, stderr = run_cli("segment", input_directory, "-o", tmp_path / "out")
    assert exit_code != 0
    assert "nuclei in 2 images" in stdout
    assert "b.tif" in stderr
    assert stderr.count("\n") == 1
    assert list(read_summary_counts(tmp_path / "out")) == ["a", "c"]
    assert "b.tif" in (tmp_path / "out/report.html").read_text()


def test_segment_gives_inputs_with_same_stem_distinct_outputs(tmp_path, run_cli):
    paths = [tmp_path / name for name in ("day1/x.tif", "day2/x.tif", "day3/x.tif", "day3/x.tiff")]
    for seed, path in enumerate(paths):
        save_tiff(path, simulate_culture(128, seed)[0])
    for batch in (paths[:2], paths[2:3], paths[3:]):
        assert run_cli("segment", *batch, "-o", tmp_path / "out")[0] == 0
    assert set(read_summary_counts(tmp_path / "out")) == {"day1_x", "day2_x", "x", "x-2"}
    assert len({path.read_bytes() for path in (tmp_path / "out").glob("*_labels.tif")}) == 4


def test_segment_writes_summary_row_for_each_time_point(tmp_path, culture_image, run_cli):
    image = culture_image[0]
    path = save_tiff(tmp_path / "t.tif", np.stack([image, 0 * image]), "TYX")
    assert run_cli("segment", path, "-o", tmp_path / "out")[0] == 0
    assert read_summary_counts(tmp_path / "out") == {"t_t0": segment(image).count, "t_t1": 0}


def test_segment_replaces_results_only_on_overwrite_or_changed_input(
    input_directory, tmp_path, run_cli
):
    command = ("segment", input_directory, "-o", tmp_path / "out")
    labels_path = tmp_path / "out/a_labels.tif"
    run_cli(*command)
    original_mtime_ns = labels_path.stat().st_mtime_ns
    exit_code, _, stderr = run_cli(*command, "--fast")
    assert exit_code != 0
    assert "fast (was false, now true)" in stderr
    assert run_cli(*command)[0] == 0
    assert labels_path.stat().st_mtime_ns == original_mtime_ns
    assert run_cli(*command, "--fast", "--overwrite")[0] == 0
    assert labels_path.stat().st_mtime_ns > original_mtime_ns
    save_tiff(input_directory / "a.tif", np.zeros((64, 64), "u1"))
    assert run_cli(*command, "--fast")[0] == 0
    assert read_summary_counts(tmp_path / "out") == {"a": 0}


def test_segment_accepts_new_options_for_failed_input(tmp_path, culture_image, run_cli):
    path = save_tiff(tmp_path / "c.tif", np.stack([culture_image[0]] * 2), "CYX")
    command = ("segment", path, "-o", tmp_path / "out")
    assert "--channel" in run_cli(*command)[2]
    assert run_cli(*command, "--channel", 1)[0] == 0


def edit_json(path, modify):
    content = json.loads(path.read_text())
    modify(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("model.json", lambda path: path.unlink(), "has no model.json"),
        ("weights.npz", lambda path: path.write_bytes(b"PK\3\4"), "weights.npz"),
        ("weights.npz", lambda path: np.savez(path, x=np.array([{}], object)), "weights.npz"),
        (
            "model.json",
            lambda path: edit_json(path, lambda content: content.update(format_version=9)),
            "version 9",
        ),
        (
            "model.json",
            lambda path: edit_json(path, lambda content: content["config"].update(stages=5)),
            "stage3a",
        ),
    ],
)
def test_segment_rejects_corrupt_model_before_writing(
    file_name, corrupt, expected_message, input_directory, tmp_path, run_cli
):
    save_model(load_model(), tmp_path / "model")
    corrupt(tmp_path / "model" / file_name)
    exit_code, _, stderr = run_cli(
        "segment", input_directory, "-o", tmp_path / "out", "--model", tmp_path / "model"
    )
    assert exit_code != 0
    assert expected_message in stderr
    assert stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--diameter", "-3"], "diameter"),
        (["--diameter", "wide"], "--diameter"),
        (["--voxel-size", "1,2,3,4"], "voxel_size"),
        (["--block", "0,1,1"], "block"),
        (["--axes", "QYX"], "axes"),
        (["--axes", "ZYX"], "does not fit"),
        (["--channel", "3"], "channel"),
        (["--marker", "0=high"], "threshold"),
        (["--regions", "absent.tif"], "absent.tif"),
        (["--nonsense"], "--nonsense"),
        (["absent"], "absent does not exist"),
        (["-o", "in/a.tif/out"], "a.tif"),
    ],
)
def test_segment_reports_invalid_option_in_one_line(
    options, expected_message, input_directory, tmp_path, run_cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    exit_code, _, stderr = run_cli("segment", input_directory, "-o", "out", *options)
    assert exit_code != 0
    assert expected_message in stderr
    assert stderr.count("\n") == 1
    assert not list(tmp_path.glob("out/*.tif"))


def test_segment_removes_summary_rows_of_obsolete_time_points(tmp_path, culture_image, run_cli):
    path = save_tiff(tmp_path / "t.tif", np.stack([culture_image[0]] * 2), "TYX")
    command = ("segment", path, "-o", tmp_path / "out")
    run_cli(*command)
    assert run_cli(*command, "--axes", "CYX", "--channel", 0, "--overwrite")[0] == 0
    assert list(read_summary_counts(tmp_path / "out")) == ["t"]
