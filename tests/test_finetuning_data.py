"""How `finetune` reads its inputs, splits them into crops, and holds out specimens."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
from helpers import (
    create_measured_results,
    draw_discs,
    sample_grid_centres,
    save_tiff,
    write_labelled_dataset,
    write_text,
)
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import RancaError, finetune, load_model, segment_files
from ranca_jax.finetuning import corrections, cropping
from ranca_jax.finetuning.datasets import read_dataset
from ranca_jax.finetuning.model_comparison import MatchCounts, find_worse_specimens
from ranca_jax.finetuning.specimens import (
    SampleOrigin,
    flatten_specimens,
    group_by_specimen,
    split_specimens,
)
from ranca_jax.inference.intensity import IntensityStatistics
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid
from ranca_jax.measurement.metrics import compute_label_centroids
from ranca_jax.options import parse_options
from ranca_jax.training.samples import Sample

ORIGIN = SampleOrigin("mouse", "stack")


def draw_disc_grid(shape=(96, 96), radius=6):
    centres = sample_grid_centres(np.random.default_rng(0), shape, 3 * radius + 2)
    return draw_discs(shape, centres, radius)


def read_samples(path, **options):
    return read_dataset(path, load_model(), parse_options(**options))


def read_specimen_names(path, **options):
    specimens = group_by_specimen(read_samples(path, **options))
    return [[sample.name for sample in specimen] for specimen in specimens]


def test_read_dataset_takes_only_corrected_images_of_result_directory(tmp_path):
    image, _ = draw_disc_grid()
    results = tmp_path / "results"
    rows = segment_files({"a": image, "b": image}, results, diameter=12, crop="0:80,0:96")
    with pytest.raises(RancaError, match=r"no label image .* has been corrected"):
        finetune(results, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    labels = tifffile.imread(results / "b_labels.tif")
    labels[:20, 10] = 0  # splits the first nucleus
    labels[20, [20, 40]] = 1000  # two new nuclei with one id
    save_tiff(results / "b_labels.tif", labels)
    [sample] = read_samples(results)
    assert (sample.name, sample.label_count) == ("b", rows[1]["count"] + 3)
    assert (sample.image[0] == image[:80]).all()
    assert sample.source_calibration.diameter_px == 12
    [sample] = read_samples(results / "a_labels.tif")
    assert (sample.name, sample.label_count) == ("a", rows[0]["count"])


def test_read_dataset_refuses_filtered_or_oversized_results(tmp_path, monkeypatch):
    image, labels = draw_disc_grid()
    pairs = {"a": (image[:, 8:], labels[:, 8:])}
    results = create_measured_results(tmp_path, pairs, exclude_border=True, expand="2px")
    with pytest.raises(RancaError, match=r"filters removed .* `ranca measure \S+ --expand \S+`"):
        read_samples(results)
    with pytest.raises(RancaError, match="--channel cannot be given with a result directory"):
        read_samples(results, channel=1)
    monkeypatch.setattr(corrections, "_MAX_VOXEL_COUNT", 1000)
    with pytest.raises(RancaError, match="have 8,448 voxels, and the limit is 1,000"):
        read_samples(results)


def test_read_dataset_pairs_image_file_with_label_file_beside_it(tmp_path):
    image, labels = draw_disc_grid((20, 40, 40), 2)
    with pytest.raises(RancaError, match="does not exist"):
        read_samples(tmp_path / "stack.tif")
    path = save_tiff(tmp_path / "stack.tif", image, "ZYX")
    with pytest.raises(RancaError, match=r"such as stack_labels\.tif, but has none"):
        read_samples(path)
    save_tiff(tmp_path / "stack_labels.tif", labels)
    [sample] = read_samples(path)
    assert (sample.labels == labels).all()


def test_specimens_of_result_directory_are_animals_of_its_sample_sheet(tmp_path):
    sheet_path = write_text(tmp_path / "sheet.csv", "image,Mouse ID\na,m1\nb,m2\nc,m1")
    pairs = dict.fromkeys("abc", draw_disc_grid())
    results = create_measured_results(tmp_path, pairs, samples=sheet_path)
    assert read_specimen_names(results) == [["a", "c"], ["b"]]


def test_specimens_of_crops_are_their_source_images_or_sample_sheet_rows(tmp_path, caplog):
    write_labelled_dataset(tmp_path, [draw_disc_grid()] * 4)
    assert read_specimen_names(tmp_path) == [["0"], ["1"], ["2"], ["3"]]
    write_text(tmp_path / "suggestions.csv", "crop,image\n0,x.tif\n1,y.tif\n2,x.tif\n3,z.tif")
    assert read_specimen_names(tmp_path) == [["0", "2"], ["1"], ["3"]]
    sheet_path = write_text(tmp_path / "sheet.csv", "image,well\nx,A1\ny,A2\nz,A02")
    assert read_specimen_names(tmp_path, samples=sheet_path) == [["0", "2"], ["1", "3"]]
    assert not caplog.text
    write_text(sheet_path, "image,animal\nx,m1\ny,m1\nz,m1")
    assert read_specimen_names(tmp_path, samples=sheet_path) == [["0", "2"], ["1"], ["3"]]
    assert "all labels come from one specimen" in caplog.text
    write_text(sheet_path, "image,animal\nx,m1\ny,m1")
    with pytest.raises(RancaError, match=r"gives no animal or well for z\.tif"):
        read_samples(tmp_path, samples=sheet_path)


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=2, max_size=9),
    st.integers(1, 100),
)
def test_split_specimens_never_trains_on_held_out_specimen(nucleus_counts, max_voxel_count):
    specimens = [
        [
            Sample(str(index), np.zeros((1, 1, count)), np.arange(1, count + 1)[None, None])
            for count in counts
        ]
        for index, counts in enumerate(nucleus_counts)
    ]
    training, held_out = split_specimens(specimens, 0.25, max_voxel_count)
    held_out_names = {sample.name for sample in flatten_specimens(held_out)}
    assert training and held_out_names
    assert not held_out_names & {sample.name for sample in training}


@pytest.fixture
def stack():
    image, labels = draw_disc_grid((16, 48, 64), 2)
    calibration = Calibration(4, Grid(), IntensityStatistics(100, 1, 800), planes=4)
    return Sample("stack", image, labels, source_calibration=calibration)


def test_split_into_crops_tiles_annotated_part_of_lone_stack(stack):
    stack.labels[:, :, 32:] = -1
    crops = cropping.split_into_crops(load_model(), {stack: ORIGIN})
    assert len({crop.name for crop in crops}) >= 8
    assert set(crops.values()) == {ORIGIN}
    assert sum(crop.image.size for crop in crops) == stack.image.size / 2
    assert sum((crop.labels > 0).sum() for crop in crops) == (stack.labels > 0).sum()
    for crop in crops:
        assert ((crop.labels > 0) == (crop.image > 100)).all()
        assert crop.source_calibration == stack.source_calibration


def test_split_into_crops_assigns_each_centre_to_one_crop(stack):
    centres = compute_label_centroids(stack.labels).T
    annotated = replace(stack, labels=0 * stack.labels, centres=centres)
    crops = cropping.split_into_crops(load_model(), {annotated: ORIGIN})
    assert sum(crop.true_count for crop in crops) == stack.label_count
    for crop in crops:
        assert (crop.image[tuple(crop.centres.astype(int))] > 100).all()


def test_split_into_crops_splits_only_large_image_among_several(stack, monkeypatch):
    small_samples = [Sample(name, stack.image[:4], stack.labels[:4]) for name in "ab"]
    monkeypatch.setattr(cropping, "_MAX_SAMPLE_VOXELS", stack.image.size // 2)
    dataset = dict.fromkeys([*small_samples, stack], ORIGIN)
    crops = cropping.split_into_crops(load_model(), dataset)
    assert [crop.name for crop in crops] == ["a", "b", "stack_z0_y0_x0", "stack_z0_y0_x32"]


def test_find_worse_specimens_ignores_change_within_noise():
    true = np.full(60, 10)
    image_indices = np.arange(3).repeat(20)

    def create_counts(errors):
        return MatchCounts(np.array([true, true + errors, true], float), image_indices)

    before = create_counts(np.repeat([9, 0, 1], 20))
    after = create_counts(np.r_[[0] * 20, np.resize([2, -2, 1, -1, 1], 20), [-3] * 20])
    assert find_worse_specimens(after, before, [["better"], ["noisy"], ["worse"]]) == [["worse"]]
    assert find_worse_specimens(after, before, [["noisy"], ["a", "b"]]) == [["a", "b"]]
