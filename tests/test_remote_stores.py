"""OME-Zarr over HTTP and S3. Every request goes to a server that the test starts on loopback."""

import base64
import hashlib
import os
import pickle
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

import numpy as np
import pytest
import zarr
from helpers import draw_discs, read_csv_rows, sample_grid_centres, save_tiff, write_text
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import inspect, measure, open_results
from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import FULL_BOX, Volume
from ranca_jax.io.read import remote_stores
from ranca_jax.io.read.formats import read_image_sources
from ranca_jax.io.urls import Credentials, parse_location

SHAPE = (8, 64, 64)
IMAGE, LABELS = draw_discs(SHAPE, sample_grid_centres(np.random.default_rng(0), SHAPE, 8), 2)
CHUNK_PATH = "/lab/brain.ome.zarr/0/c/0/1/1"
SECRET = "s3cr3t"


class FileHandler(BaseHTTPRequestHandler):
    """Serves `server.directory` with ETags and ranges, which is all that S3 needs for reading.

    `server.get_fault(request)` returns a status code, "truncate", or None to answer normally.
    """

    def do_GET(self):
        url_path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, url_path))
        path = self.server.directory / url_path[1:]
        fault = self.server.get_fault(self) or (None if path.is_file() else self.server.missing)
        if isinstance(fault, int):
            self.send_error(fault, explain=self.path)  # like many servers, it quotes the query
            return
        content = path.read_bytes()
        headers = {"ETag": hashlib.sha1(content).hexdigest()} if self.server.has_etags else {}
        headers |= self.server.extra_headers
        if byte_range := self.headers["Range"]:
            first, last = byte_range.removeprefix("bytes=").split("-")
            start = int(first) if first else len(content) - int(last)
            stop = int(last) + 1 if first and last else len(content)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content = content[start:stop]
        self.send_response(206 if byte_range else 200)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if fault == "truncate" else content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class FileServer(ThreadingHTTPServer):
    request_queue_size = 128
    missing = 404  # the status of a file that does not exist
    has_etags = True

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.directory = directory
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/lab/brain.ome.zarr"
        self.requests = []
        self.extra_headers = {}
        self.get_fault = lambda request: None

    def fail_chunk(self, fault, methods=("GET", "HEAD")):
        self.get_fault = lambda request: (
            fault if urlsplit(request.path).path == CHUNK_PATH and request.command in methods else 0
        )

    def handle_error(self, request, client_address):
        pass  # a client may close its connection early


def write_ome_zarr(path, image=IMAGE, level_count=2, zarr_format=3, **array_options):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    datasets = []
    for level in range(level_count):
        step = 2**level
        data = image[:, ::step, ::step]
        group.create_array(str(level), data=data, **{"chunks": (8, 32, 32)} | array_options)
        transform = {"type": "scale", "scale": [2.0, step / 2, step / 2]}
        datasets.append({"path": str(level), "coordinateTransformations": [transform]})
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update({"ome": metadata} if zarr_format == 3 else metadata)


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    delay = timedelta(milliseconds=1)
    backoff = {"init_backoff": delay, "max_backoff": 2 * delay}
    monkeypatch.setattr(remote_stores, "RETRY_CONFIG", {"max_retries": 3, "backoff": backoff})
    remote_stores._create_client.cache_clear()
    write_ome_zarr(tmp_path / "www/lab/brain.ome.zarr")
    with FileServer(tmp_path / "www") as file_server:
        threading.Thread(target=file_server.serve_forever, args=[0.01]).start()
        yield file_server
        file_server.shutdown()


def read_voxels(url):
    [source] = read_image_sources(url)
    return Volume(source)[FULL_BOX]


def measure_url(url, tmp_path, **options):
    if not (label_path := tmp_path / "labels.tif").exists():
        save_tiff(label_path, LABELS)
    return measure(url, tmp_path / "out", labels=label_path, **options)


def list_files_with_secret(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in paths if SECRET.encode() in path.read_bytes()]


@given(
    password=st.text("aZ9/?#@:%+=", max_size=8).map(lambda text: SECRET + text),
    is_escaped=st.booleans(),
    is_path=st.booleans(),
)
def test_parse_location_separates_credentials(password, is_escaped, is_path, tmp_path_factory):
    password = quote(password, safe="") if is_escaped else password.replace("@", "")
    url = f"https://user:{password}@host:80/lab/a.zarr?token={SECRET}"
    path = parse_location(type(tmp_path_factory.getbasetemp())(url) if is_path else url)
    child = pickle.loads(pickle.dumps(path.parent / "b.zarr"))
    assert (str(path), str(child)) == ("https://host:80/lab/a.zarr", "https://host:80/lab/b.zarr")
    assert SECRET in child.credentials.user_info
    assert child.credentials.query == f"token={SECRET}"
    assert SECRET not in repr([path, path.parts, path.credentials])
    assert path.with_segments("https://other/a.zarr").credentials == Credentials()


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2}, {"chunks": (4, 16, 16), "shards": (8, 32, 32)}], ids=str
)
def test_http_store_with_empty_chunks_equals_local_store(options, server):
    image = IMAGE * (np.arange(64) < 32)
    write_ome_zarr(server.directory / "a brain.zarr", image, **options)
    [source] = read_image_sources(f"http://{server.address}/a%20brain.zarr/")
    assert source.voxel_um == (2, 0.5, 0.5)
    assert np.array_equal(Volume(source)[FULL_BOX], image)
    box = (slice(1, 3), slice(20, 40), slice(20, 40))
    assert np.array_equal(Volume(source)[box], image[box])


@pytest.mark.parametrize("fault", [500, 503, 429, "truncate"])
def test_read_retries_transient_failure(fault, server):
    faults = [fault, fault]
    server.get_fault = lambda request: request.path == CHUNK_PATH and faults and faults.pop()
    assert np.array_equal(read_voxels(server.url), IMAGE)
    assert not faults


@pytest.mark.parametrize(
    ("fault", "methods", "message"),
    [
        (503, ["GET"], "status 503"),
        (403, ["GET"], "denied"),
        ("truncate", ["GET"], "transfer failed"),
        (404, ["GET"], "failed to deliver"),
        (404, ["GET", "HEAD"], "next pyramid level has data"),
    ],
)
def test_read_raises_if_chunk_does_not_arrive(fault, methods, message, server):
    server.fail_chunk(fault, methods)
    with pytest.raises(RancaError, match=message) as error_info:
        read_voxels(f"{server.url}?token={SECRET}")
    assert f"{server.address}{CHUNK_PATH}" in str(error_info.value)
    assert SECRET not in str(error_info.value)


def test_read_raises_if_store_disappears(server):
    [source] = read_image_sources(server.url)
    server.get_fault = lambda request: 404
    with pytest.raises(RancaError, match="failed to deliver"):
        Volume(source)[FULL_BOX]


def test_open_tolerates_403_for_absent_metadata_and_names_other_errors(server):
    with pytest.raises(RancaError, match=r"a\.tif is not a Zarr store"):
        read_voxels(f"http://{server.address}/a.tif")
    server.missing = 403
    assert np.array_equal(read_voxels(server.url), IMAGE)
    server.get_fault = lambda request: 401
    with pytest.raises(RancaError, match="was denied"):
        read_voxels(server.url)
    with pytest.raises(RancaError, match="cannot be the URL"):
        measure({"a": IMAGE}, f"http://{server.address}/out", labels=LABELS)


def test_http_plate_is_found_from_its_metadata(server):
    path = server.directory / "plate.zarr"
    wells = [{"path": "B/10"}, {"path": "B/2"}]
    root = zarr.open_group(path, mode="w", attributes={"ome": {"plate": {"wells": wells}}})
    for well in wells:
        root.create_group(well["path"], attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        write_ome_zarr(path / well["path"] / "0", level_count=1)
    for location in (path, f"http://{server.address}/plate.zarr"):
        assert [source.scene for source in read_image_sources(location)] == ["B/2/0", "B/10/0"]


@pytest.mark.parametrize("is_in_url", [False, True])
def test_s3_store_uses_credentials_and_stores_none(is_in_url, server, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT", f"http://{server.address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "other" if is_in_url else "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    server.extra_headers = {"Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}
    server.get_fault = lambda request: (
        "Credential=key/" not in request.headers["Authorization"] and 403
    )
    user_info = f"key:{SECRET}/x@" if is_in_url else ""
    [row] = measure_url(f"s3://{user_info}lab/brain.ome.zarr", tmp_path)
    assert (row["count"], row["folder"]) == (LABELS.max(), "s3://lab")
    assert not list_files_with_secret(tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "variable"),
    [("s3", "AWS_ACCESS_KEY_ID"), ("gs", "GOOGLE_SERVICE_ACCOUNT"), ("az", "AZURE_STORAGE_TOKEN")],
)
def test_get_bucket_config_is_anonymous_without_credentials(scheme, variable, monkeypatch):
    monkeypatch.setattr(os, "environ", {"AWS_REGION": "region"})
    assert remote_stores.get_bucket_config(scheme, Credentials()) == {"skip_signature": True}
    os.environ[variable] = "value"
    assert remote_stores.get_bucket_config(scheme, Credentials()) == {}


def test_cli_resumes_after_failure_and_leaks_no_credentials(server, tmp_path, run_cli):
    authorization = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
    failing_paths = {CHUNK_PATH}

    def get_fault(request):
        url = urlsplit(request.path)
        if (request.headers["Authorization"], url.query) != (authorization, f"token={SECRET}"):
            return 401
        return 503 if url.path in failing_paths else None

    server.get_fault = get_fault
    url = server.url.replace("//", f"//user:{SECRET}@") + f"?token={SECRET}"
    label_path = save_tiff(tmp_path / "labels.tif", LABELS)
    output_directory = tmp_path / "out"
    arguments = ("measure", url, "--labels", label_path, "-o", output_directory)
    status, stdout, stderr = run_cli(*arguments)
    assert status == 1
    assert f"{server.url}: " in stderr
    assert SECRET not in stdout + stderr
    assert "status 503" in (output_directory / "report.html").read_text()
    assert not read_csv_rows(output_directory / "summary.csv")
    assert not list_files_with_secret(output_directory)

    failing_paths.clear()
    assert run_cli(*arguments)[0] == 0
    report = (output_directory / "report.html").read_text()
    assert "status 503" not in report
    assert f"ranca measure {server.url} " in report
    assert not list_files_with_secret(output_directory)
    # Without the credentials, the stored nuclei can still be filtered.
    [row] = measure(output_directory, min_diameter="1px")
    assert (row["name"], row["count"], row.get("input_missing")) == ("brain", LABELS.max(), None)


@pytest.mark.parametrize("has_etags", [True, False])
def test_measure_detects_changed_remote_chunk(has_etags, server, tmp_path):
    server.has_etags = has_etags
    measure_url(server.url, tmp_path)
    assert np.array_equal(open_results(tmp_path / "out")["brain"].source[:], IMAGE)
    measure(tmp_path / "out")
    zarr.open_array(server.directory / "lab/brain.ome.zarr/0")[0, 0, 0] = 7
    with pytest.raises(RancaError, match="has changed"):
        measure(tmp_path / "out")


def test_manifest_combines_urls_as_channels(server, tmp_path):
    write_ome_zarr(server.directory / "lab/marker.zarr", IMAGE // 2)
    server.get_fault = lambda request: SECRET not in request.path and 403
    marker_url = f"http://{server.address}/lab/marker.zarr"
    lines = [f"{server.url}?{SECRET},a,1:DAPI", f"{marker_url}?{SECRET},a,2:GFP"]
    manifest_path = write_text(tmp_path / "in.csv", "\n".join(["path,image,channel", *lines]))
    assert [row["path"] for row in inspect(manifest_path).rows] == [server.url, marker_url]
    [row] = measure_url(manifest_path, tmp_path, markers="GFP=100")
    assert row["marker_GFP_positive"] == LABELS.max()
    assert not list_files_with_secret(tmp_path / "out")


def test_remote_volume_is_readable_after_pickling_for_worker(server):
    [source] = read_image_sources(f"{server.url}?token={SECRET}")
    server.get_fault = lambda request: SECRET not in request.path and 403
    fingerprint = Volume(source).compute_stat_fingerprint(FULL_BOX)
    content = pickle.dumps(Volume(source))
    remote_stores._create_client.cache_clear()
    volume = pickle.loads(content)
    assert np.array_equal(volume[FULL_BOX], IMAGE)
    assert volume.compute_stat_fingerprint(FULL_BOX) == fingerprint
