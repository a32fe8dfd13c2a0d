"""Arrays, sample sheets, units, and what a result directory remembers about its inputs."""

import json
import pickle
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
from helpers import (
    create_measured_results,
    draw_discs,
    list_image_items,
    read_csv_rows,
    save_tiff,
    simulate_culture,
    write_text,
)

import ranca_jax
from ranca_jax import RancaError, compare, measure, open_results, segment, segment_files
from ranca_jax.io.array_sources import create_array_source
from ranca_jax.io.image_selection import get_single_item
from ranca_jax.io.image_source import FULL_BOX
from ranca_jax.io.sample_sheet import read_sample_sheet

IMAGE, LABELS = draw_discs((24, 24), [(6, 6), (16, 16)])
QUICK_OPTIONS = {"fast": True, "diameter": 14}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measure_discs(names, **options):
    return create_measured_results(Path(), dict.fromkeys(names, (IMAGE, LABELS)), **options)


def read_sheet(text):
    return read_sample_sheet(write_text(Path("sheet.csv"), text))


def test_segment_returns_picklable_result_for_each_image_of_list():
    image = simulate_culture(96, 0)[0]
    path = save_tiff(Path("x.tif"), image)
    results = segment([image, path], markers="0=1", expand=2, **QUICK_OPTIONS)
    assert [result.labels.shape for result in results] == [(96, 96)] * 2
    for result in results:
        restored = pickle.loads(pickle.dumps(result))
        assert restored.table.equals(result.table) and restored.markers == result.markers
        assert np.array_equal(restored.cells, result.cells)
        assert np.array_equal(restored.probabilities, result.probabilities)
        assert restored.plot().get_title() == f"{result.count} nuclei"


def test_xarray_dimensions_channels_and_coordinates_are_used():
    xarray = pytest.importorskip("xarray")
    coordinates = {
        "channel": ["GFP", "DAPI"],
        "y": np.arange(24) * 0.5,
        "x": ("x", np.arange(24) * 500, {"units": "nm"}),
    }
    array = xarray.DataArray(np.dstack([0 * IMAGE, IMAGE]), coordinates, ("y", "x", "channel"))
    [row] = measure({"a": array}, "out", labels=LABELS)
    assert row["voxel_um"] == "0.5x0.5"
    assert open_results("out")["a"].table["mean_intensity"].to_pylist() == [900, 900]
    movie = xarray.DataArray(np.stack([IMAGE] * 6), {"x": range(24)}, ("t", "y", "x"))
    assert create_array_source(movie).voxel_um == (None, None, None)
    with pytest.raises(RancaError, match="segment_files"):
        segment(movie)


def test_measure_accepts_arrays_of_labels():
    assert measure(IMAGE, "one", labels=LABELS > 0)[0]["count"] == 2
    rows = measure({"a": IMAGE, "b": IMAGE}, "two", labels={"a": LABELS, "b": LABELS % 2})
    assert [row["count"] for row in rows] == [2, 1]
    with pytest.raises(RancaError, match=r"\(y, x\) or \(z, y, x\)"):
        measure(IMAGE, "three", labels=np.ones(3))


@pytest.mark.parametrize(
    ("unit", "step"), [("dm", 2e-5), ("Å", 2e4), ("pm", 2e6), ("Mm", 2e-12), ("in", 2 / 25400)]
)
def test_read_tiff_converts_ome_length_unit(unit, step):
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeZ": step, "PhysicalSizeZUnit": unit}
    path = save_tiff(Path("x.ome.tif"), np.stack([IMAGE] * 2), "ZYX", metadata=sizes)
    assert list_image_items(path)[0].source.voxel_um[0] == pytest.approx(2)


def test_metaseries_gives_pixel_size_and_nuclear_channel():
    for index, stain in enumerate(("FITC", "DAPI"), 1):
        properties = [
            ("spatial-calibration-state", "bool", "on"),
            ("spatial-calibration-x", "float", "1.3672"),
            ("spatial-calibration-y", "float", "1.3672"),
            ("spatial-calibration-units", "string", "um"),
            ("_IllumSetting_", "string", stain),
        ]
        body = "".join('<prop id="{}" type="{}" value="{}"/>'.format(*row) for row in properties)
        xml = f"<MetaData><PlaneInfo>{body}</PlaneInfo></MetaData>"
        tags = {"description": xml, "software": "MetaSeries", "metadata": None}
        tifffile.imwrite(f"p_B02_s1_w{index}.tif", IMAGE * index, **tags)
    [item] = list_image_items(Path())
    assert item.source.voxel_um == (None, 1.3672, 1.3672)
    assert (
        item.select_nuclear_channel(None)[0] == item.get_channel("w2") == item.get_channel("DAPI")
    )


def test_read_lif_gives_channel_names(data_directory):
    pytest.importorskip("liffile")
    from ranca_jax.io.read.formats import read_image_sources

    sources = read_image_sources(data_directory / "formats/xz-example.lif")
    assert sources[0].channels == ("FITC", "TRITC")


@pytest.mark.parametrize(("gain", "offset"), [(42, 0), (30, 0), (1, -110), (60, -32768)])
def test_int16_values_are_unwrapped_only_if_they_overflowed(gain, offset):
    expected = IMAGE.astype(int) * gain + offset + np.arange(24)
    item = get_single_item([create_array_source(expected.astype(np.int16))], None, "x")
    volume, notes = item.select_nuclear_channel(None)
    assert np.array_equal(volume[FULL_BOX][0], expected)
    assert any("int16" in note for note in notes) == (gain == 42)


@pytest.mark.parametrize(
    ("condition", "control", "expected"),
    [
        ("negative control", "no", 0),
        ("negative control", "", 0),
        ("positive control", "", 0),
        ("isotype control", "", 0),
        ("no primary tumour", "", 0),
        ("No primary", "", -1),
        ("unstained", "no", 0),
        ("vehicle", "negative control", -1),
        ("drug", "positive", 1),
    ],
)
def test_get_control_role(condition, control, expected):
    sheet = read_sheet(f"well,condition,control\nB02,{condition},{control}")
    assert sheet.get_control_role(sheet.rows[0]) == expected


def test_sample_sheet_merges_spellings_but_not_genotypes():
    decomposed = unicodedata.normalize("NFD", "Traité")
    sheet = read_sheet(f"image,genotype,group\na,AA,traité\nb,Aa,{decomposed}\nc,aa,TRAITÉ")
    assert [row.cells["genotype"] for row in sheet.rows] == ["AA", "Aa", "aa"]
    assert {row.cells["group"] for row in sheet.rows} == {"traité"}


def test_summary_keeps_every_sheet_column_and_takes_its_well():
    sheet = read_sheet("image,well,plate,time,model,notes\nx_B02_s1,C3,one,24h,EAE,bubble")
    [row] = open_results(measure_discs(["x_B02_s1"], samples=sheet.path)).summary
    columns = ("well", "plate", "sample_time", "sample_model", "sample_notes")
    assert [row[name] for name in columns] == ["C03", "one", "24h", "EAE", "bubble"]
    assert measure("results")[0]["well"] == "B02"


def test_sheet_of_wells_matches_words_of_names_and_keeps_name_column():
    sheet = read_sheet("Well,Name\nB02,DMSO\nB03,taxol")
    results = open_results(measure_discs(["B02", "P14_B03"], samples=sheet.path))
    assert [(row["well"], row["sample_name"]) for row in results.summary] == [
        ("B02", "DMSO"),
        ("B03", "taxol"),
    ]
    assert compare("results", sheet.path, "Name", "out").unit == "well"


@pytest.mark.parametrize(
    ("template", "wells", "expected_unit"),
    [
        ("ctrl_{}", ["F01", "F02"], "field"),
        ("WT_{}_s1", ["P14", "P21"], "field"),
        ("assay_{}_s1", ["B02", "P14"], "well"),
        ("assay_{}_s1_w1", ["D02", "P14"], "well"),
    ],
)
def test_stored_wells_are_units_only_if_not_guessed(template, wells, expected_unit):
    names = [template.format(well) for well in wells]
    labels = dict.fromkeys(names, LABELS)
    for name in names:
        save_tiff(Path(f"images/{name}.tif"), IMAGE)
    measure("images", "results", labels=labels, group=False)
    for name, well in zip(names, wells, strict=True):  # rewrite the records as 0.2.0 stored them
        path = Path(f"results/.ranca/{name}.record.json")
        record = json.loads(path.read_text())
        del record["origin"]["location"]
        record["summary"] |= {"well": well, "row": well[0], "column": int(well[1:]), "site": 1}
        path.write_text(json.dumps(record))
    sheet = read_sheet("image,group\n" + "".join(f"{name},a\n" for name in names))
    assert compare("results", sheet.path, "group", "out").unit == expected_unit
    assert [row.get("well") for row in measure("results")] == (
        wells if expected_unit == "well" else [None, None]
    )


def test_report_names_failed_and_deleted_inputs_of_earlier_runs():
    measure_discs(["deleted", "kept"])
    write_text(Path("images/broken.tif"), "II*")
    with pytest.raises(RancaError, match=r"broken\.tif"):
        measure("images", "results", labels="labels")
    Path("images/deleted.tif").unlink()
    measure("images/kept.tif", "results", labels="labels")
    report = Path("results/report.html").read_text("utf-8")
    assert "broken.tif" in report and "<li>deleted.tif</li>" in report
    notes = [row["notes"] for row in read_csv_rows(Path("results/summary.csv"))]
    assert "no longer exists" in notes[0] and not notes[1]
    measure_discs(["broken", "deleted"])
    report = Path("results/report.html").read_text("utf-8")
    assert "could not be processed" not in report and "no longer exist" not in report


def test_other_precision_is_refused_or_recounted_with_overwrite():
    inputs = save_tiff(Path("x.tif"), simulate_culture(96, 0)[0])

    def run_segment(precision, **options):
        model = ranca_jax.load_model(precision=precision)
        return segment_files(inputs, "out", model, **QUICK_OPTIONS, **options)[0]["precision"]

    assert run_segment("int8") == "int8"
    with pytest.raises(RancaError, match="precision int8, not float32"):
        run_segment("float32")
    assert run_segment("float32", overwrite=True) == "float32"
    assert open_results("out")["x"].record.plan.precision == "float32"


def test_default_precision_is_that_of_the_workers(monkeypatch):
    module = sys.modules["ranca_jax.workflows.segment_files"]
    monkeypatch.setattr(module, "_get_worker_precision", lambda *_: "bfloat16")
    inputs = save_tiff(Path("x.tif"), simulate_culture(96, 0)[0])
    with mock.patch.object(module, "create_segment_job", wraps=module.create_segment_job) as create:
        [row] = segment_files(inputs, "out", **QUICK_OPTIONS)
    assert row["precision"] == "bfloat16"
    assert create.call_args.args[0].precision is None  # so that each worker resolves it


def test_second_suggest_keeps_earlier_rows():
    inputs = {f"field{seed}": simulate_culture(96, seed)[0] for seed in range(2)}
    rows = [ranca_jax.suggest(inputs, "out", count=1, diameter=14)[0] for _ in range(2)]
    stored_rows = read_csv_rows(Path("out/suggestions.csv"))
    assert [row["crop"] for row in stored_rows] == [row["crop"] for row in rows]


def test_measure_refuses_read_only_directory(monkeypatch):
    results = measure_discs(["a"])
    monkeypatch.setattr("os.access", lambda path, mode: False)  # chmod would not bind root
    with pytest.raises(RancaError, match="read-only"):
        measure(results)
