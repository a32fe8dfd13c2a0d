"""The manual's `console` and `python` examples run, and its long-running `sh` examples parse."""

import re
import shlex
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import typer
from helpers import save_tiff, simulate_culture, write_labelled_dataset

from ranca_jax.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "tests/released/programs.md",
]


def read_examples(page, language):
    text = page.read_text(encoding="utf-8")
    return list(map(dedent, re.findall(rf"```{language}\n(.*?) *```", text, re.DOTALL)))


def read_shell_commands(page):
    return re.findall(r"^ranca (.*)", "".join(read_examples(page, "sh")), re.MULTILINE)


@pytest.fixture
def example_files(tmp_path, monkeypatch, culture_image, tissue):
    """Change to a directory with the files that the manual's examples name."""
    monkeypatch.chdir(tmp_path)
    image = culture_image[0]
    for name in ("field.tif", "plate/a1.tif"):
        save_tiff(tmp_path / name, image)
    metadata = {"Channel": {"Name": ["DAPI", "GFP", "RFP"]}}
    save_tiff(tmp_path / "channels.tif", np.stack([image] * 3), "CYX", ome=True, metadata=metadata)
    volume = tissue[0][:8, :128, :128]
    save_tiff(tmp_path / "volume.tif", volume, "ZYX")
    for z, plane in enumerate(volume):
        save_tiff(tmp_path / f"planes/{z}.tif", plane)
    save_tiff(tmp_path / "atlas.tif", np.array([[2, 3], [0, 3]], "u1"))
    region_names = read_examples(ROOT / "docs/markers-and-regions.md", "csv")[0]
    (tmp_path / "names.csv").write_text(region_names)
    write_labelled_dataset(tmp_path / "labelled", [simulate_culture(128, 1)])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_examples(page, "console") or read_examples(page, "python")],
    ids=lambda page: page.name,
)
def test_examples_run(page, example_files, run_cli):
    for line in "".join(read_examples(page, "console")).splitlines():
        status, _, stderr = run_cli(*shlex.split(line)[1:])
        assert status == 0, f"{line}: {stderr}"
    for code in read_examples(page, "python"):
        exec(code, {})


@pytest.mark.parametrize("page", list(filter(read_shell_commands, PAGES)), ids=lambda p: p.name)
def test_shell_examples_parse(page):
    commands = typer.main.get_command(app).commands
    for line in read_shell_commands(page):
        name, *arguments = shlex.split(line)
        assert commands[name].make_context(name, arguments).params, line


def test_eval_commands_name_existing_modules_and_options():
    text = "".join(example for page in PAGES for example in read_examples(page, "sh"))
    commands = re.findall(r"python -m eval\.(\w+)(.*)", text.replace("\\\n", " "))
    assert commands
    for module, arguments in commands:
        source = (ROOT / f"eval/{module}.py").read_text("utf-8")
        for option in re.findall(r" --([\w-]+)", arguments):
            is_parameter = re.search(rf"\b{option.replace('-', '_')}:", source)
            assert is_parameter or f'"--{option}"' in source, (module, option)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_each_package_imports_only_earlier_layers():
    layers = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert {*layers} == {path.parent.name for path in ROOT.glob("ranca_jax/*/__init__.py")}
    for index, package in enumerate(layers):
        for path in (ROOT / "ranca_jax" / package).rglob("*.py"):
            imported = re.findall(r"^ *from ranca_jax\.(\w+)", path.read_text("utf-8"), re.M)
            assert not {*imported} & {*layers[index + 1 :]}, path


def test_cited_files_exist():
    for path in [*PAGES, *ROOT.glob("ranca_jax/**/*.py"), *ROOT.glob("configs/*")]:
        for name in re.findall(r"\bdocs/[\w-]+\.md|(?<=`)\w+/[\w/]+\.py", path.read_text("utf-8")):
            assert (ROOT / name).exists() or (ROOT / "ranca_jax" / name).exists(), (path, name)
