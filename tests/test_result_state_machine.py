"""Random sequences of runs, kills and edits on one result directory."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from helpers import read_csv_rows, save_tiff
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from test_result_directory import get_expected_count, kill_at_rename, simulate_image

from ranca_jax import RancaError, measure, open_results, segment_files
from ranca_jax.io.fingerprints import compute_stat_fingerprint
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.image_state import ImageState, ImageStatus


def catch_error(function, *arguments):
    """Call `function`, and return the text of the `RancaError` that it raises, or ""."""
    try:
        function(*arguments)
    except RancaError as error:
        return str(error)
    return ""


class ResultDirectoryMachine(RuleBasedStateMachine):
    """A user who runs, kills, edits, touches and renames, and never passes --overwrite."""

    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.root = Path(self.temporary_directory.name).resolve()
        self.output_directory = self.root / "out"
        self.input_directory = self.root / "in0"
        self.counter = count(1)
        self.seeds = {}  # of each input file's current content, by file name
        self.segmented_seeds = {}  # of the content that each input's stored nuclei came from
        self.edited_contents = []
        self.write_input("a", 0)

    def teardown(self):
        self.temporary_directory.cleanup()

    def segment_inputs(self):
        segment_files(self.input_directory, self.output_directory, fast=True)

    def list_edited_outputs(self):
        """Return the names of the output files that hold the user's content."""
        paths = filter(Path.is_file, self.output_directory.glob("*.*"))
        return {path.name for path in paths if path.read_bytes() in self.edited_contents}

    def read_states(self):
        """Return the stored state of each image, by its input's file name."""
        directory = ResultDirectory(self.output_directory)
        records = directory.read_records()
        return {record.input_filename: ImageState(directory, record) for record in records}

    def is_summary_refusal_expected(self):
        # With records and no manifest, an edited summary is renamed rather than refused.
        has_manifest = (self.output_directory / ".ranca/digests.json").exists()
        is_edited = "summary.csv" in self.list_edited_outputs()
        return is_edited and (has_manifest or not self.read_states())

    def assert_refuses_only_edited_outputs(self, error, edited_names):
        for line in error.splitlines():
            assert "--overwrite" in line and any(name in line for name in edited_names), line

    def check_summary(self):
        """Assert that each row has the right count for an input, and return the rows' counts."""
        rows = read_csv_rows(self.output_directory / "summary.csv")
        counts = {row["image"]: int(row["count"]) for row in rows}
        assert len(counts) == len(rows)
        assert counts == {name: get_expected_count(self.seeds[name]) for name in counts}
        return counts

    @rule(name=st.sampled_from("abc"), seed=st.integers(0, 3))
    def write_input(self, name, seed):
        save_tiff(self.input_directory / f"{name}.tif", simulate_image(seed))
        self.seeds[f"{name}.tif"] = seed

    @rule()
    def touch_inputs(self):
        for path in self.input_directory.iterdir():
            path.touch()

    @rule()
    def rename_input_directory(self):
        # An input that both moves and changes between two runs cannot be told from a new one.
        self.run_segment(1)
        self.input_directory = self.input_directory.rename(self.root / f"in{next(self.counter)}")
        self.run_segment(1)

    @rule(name=st.sampled_from(["a_nuclei.csv", "b_labels.tif", "summary.csv"]))
    def edit_output(self, name):
        self.output_directory.mkdir(exist_ok=True)
        if name not in self.list_edited_outputs():
            self.edited_contents.append(f"user content {next(self.counter)}".encode())
            (self.output_directory / name).write_bytes(self.edited_contents[-1])

    @rule()
    def move_edited_outputs(self):
        for name in self.list_edited_outputs():
            (self.output_directory / name).rename(self.root / f"moved{next(self.counter)}")

    @rule(rename_index=st.integers(0, 20))
    def kill_segment(self, rename_index):
        edited_names = self.list_edited_outputs()
        with kill_at_rename(rename_index):
            self.assert_refuses_only_edited_outputs(catch_error(self.segment_inputs), edited_names)

    @rule(thread_count=st.integers(1, 2))
    def run_segment(self, thread_count):
        edited_names = self.list_edited_outputs()
        is_refusal_expected = self.is_summary_refusal_expected()
        with ThreadPoolExecutor() as pool:
            errors = list(pool.map(catch_error, [self.segment_inputs] * thread_count))
        for error in errors:
            self.assert_refuses_only_edited_outputs(error, edited_names)
        if is_refusal_expected:
            assert all("summary.csv" in error for error in errors)
            self.move_edited_outputs()
            self.run_segment(1)
            return
        counts = self.check_summary()
        if not any(errors):
            assert counts.keys() == self.seeds.keys()
            images = open_results(self.output_directory).values()
            assert {image.summary["image"]: image.count for image in images} == counts

    def predict_measure_failures(self, statuses):
        """Return, by input file name, a fragment of each required and each optional failure."""
        edited_names = self.list_edited_outputs()
        required = {}
        optional = {}
        for name, status in statuses.items():
            if self.segmented_seeds[name] != self.seeds[name]:
                required[name] = "has changed since it was counted"
            elif name == "b.tif" and "b_labels.tif" in edited_names:
                required[name] = "b_labels.tif"  # the edit is not a readable label image
            elif name == "a.tif" and "a_nuclei.csv" in edited_names:
                # An edited table is kept, and conflicts only if the killed run was replacing it.
                optional |= {name: "a_nuclei.csv"} if status is ImageStatus.PUBLISHING else {}
        return required, optional

    @rule()
    def run_measure(self):
        statuses = {
            name: state.status
            for name, state in self.read_states().items()
            if state.status in (ImageStatus.FINISHED, ImageStatus.PUBLISHING)
        }
        is_refusal_expected = self.is_summary_refusal_expected()
        required, optional = self.predict_measure_failures(statuses)
        error = catch_error(measure, self.output_directory)
        if not (self.output_directory / ".ranca").exists():
            assert "is not a result directory" in error
        elif not statuses:
            assert "holds no finished results" in error
        elif is_refusal_expected:
            assert "summary.csv" in error and "--overwrite" in error
        else:
            failures = {Path(line.split(": ")[0]).name: line for line in error.splitlines()}
            assert required.keys() <= failures.keys() <= (required | optional).keys(), error
            assert all((required | optional)[name] in line for name, line in failures.items())
            assert self.check_summary().keys() >= statuses.keys() - failures.keys()

    @invariant()
    def track_segmented_seeds(self):
        for name, state in self.read_states().items():
            if state.matches_input(compute_stat_fingerprint([self.input_directory / name])):
                self.segmented_seeds[name] = self.seeds[name]

    @invariant()
    def check_no_edit_is_lost(self):
        contents = {path.read_bytes() for path in self.root.rglob("*") if path.is_file()}
        assert contents >= set(self.edited_contents)


TestResultDirectoryMachine = ResultDirectoryMachine.TestCase
TestResultDirectoryMachine.settings = settings(max_examples=15, stateful_step_count=12)
