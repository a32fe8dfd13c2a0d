"""Zarr stores on web servers and in object stores, read through obstore."""

import asyncio
import base64
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from itertools import batched
from typing import Any
from urllib.parse import unquote

import obstore
import xxhash
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import HTTPStore, from_url
from zarr.core.sync import sync
from zarr.storage import ObjectStore

from ranca_jax.errors import RancaError
from ranca_jax.io.urls import Credentials, RemotePath

RETRY_CONFIG: Any = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
# The default timeout of 30 s covers the whole response, which is too short for a large chunk.
_CLIENT_OPTIONS = {"allow_http": True, "timeout": "30m", "read_timeout": "60s"}
_MAX_CONCURRENT_REQUESTS = 32
_METADATA_KEY_PATTERN = re.compile(r"(^|/)(zarr\.json|\.z[a-z]+)$")
# Without any of these environment variables, obstore would wait for a cloud machine's metadata
# service, and fail on a public bucket.
_CREDENTIAL_VARIABLE_PATTERNS = {
    "s3": r"AWS_(ACCESS_KEY_ID|WEB_IDENTITY_TOKEN_FILE|CONTAINER_CREDENTIALS_\w+|SKIP_SIGNATURE)",
    "gs": r"GOOGLE_(SERVICE_ACCOUNT\w*|APPLICATION_CREDENTIALS|BEARER_TOKEN|SKIP_SIGNATURE)",
    "az": r"AZURE_(\w+_KEY|\w*TOKEN\w*|\w*CLIENT_ID|USE_AZURE_CLI|SKIP_SIGNATURE)",
}


def get_bucket_config(scheme: str, credentials: Credentials) -> dict[str, Any]:
    """Return obstore's configuration for an object store, in addition to that of the environment.

    Args:
        scheme: "s3", "gs" or "az".
        credentials: Those of the URL. With none there or in the environment, access is anonymous.
    """
    if scheme == "s3" and credentials.user_info:
        key_id, _, secret = map(unquote, credentials.user_info.partition(":"))
        return {"access_key_id": key_id, "secret_access_key": secret}
    if scheme == "az" and credentials.query:
        return {"sas_key": credentials.query}
    if any(re.fullmatch(_CREDENTIAL_VARIABLE_PATTERNS[scheme], name) for name in os.environ):
        return {}
    return {"skip_signature": True}


@contextmanager
def _wrap_request_errors(url: object) -> Iterator[None]:
    """Convert obstore's errors, whose messages quote the URL's query and the server's response."""
    try:
        yield
    except PermissionDeniedError, UnauthenticatedError:
        raise AccessDeniedError(
            f"access to {url} was denied: check the credentials, in the URL or the environment; "
            "results do not store them, so a later command needs them again"
        ) from None
    except BaseError as error:
        status = re.search(r"status code: (\d{3})", str(error))
        cause = f"the server answered with status {status[1]}" if status else "the transfer failed"
        raise RancaError(
            f"cannot read {url}, because {cause}: check the URL and the network, "
            "and run the same command again to resume"
        ) from None


class AccessDeniedError(RancaError):
    """A server answered with status 401 or 403."""


@lru_cache(16)
def _create_client(url: str, credentials: Credentials) -> Any:
    """Return an obstore store whose keys are relative to `url`. Its connections are reused."""
    scheme = url.partition(":")[0]
    options: Any = {"client_options": dict(_CLIENT_OPTIONS), "retry_config": RETRY_CONFIG}
    if credentials.user_info and scheme.startswith("http"):
        token = base64.b64encode(unquote(credentials.user_info).encode()).decode()
        options["client_options"]["default_headers"] = {"Authorization": f"Basic {token}"}
    try:
        if scheme.startswith("http"):
            return HTTPStore(f"{url}?{credentials.query}".removesuffix("?"), **options)
        return from_url(url, config=get_bucket_config(scheme, credentials), **options)  # type: ignore[call-overload]
    except BaseError, ValueError:
        raise RancaError(
            f"{url} cannot be opened: check the URL, and the environment variables of its store"
        ) from None


class RemoteStore(ObjectStore):
    """A read-only Zarr store that records which keys it did not find.

    Attributes:
        url: The store's URL.
        missing_keys: The requested keys that the server does not have.
        denied_errors: The errors of metadata files. They are not raised, because Zarr requests
            the files of all its versions, and many servers deny access to a file that they lack.
    """

    def __init__(self, url: RemotePath) -> None:
        super().__init__(_create_client(str(url), url.credentials), read_only=True)
        self.url = url
        self.missing_keys: set[str] = set()
        self.denied_errors: list[AccessDeniedError] = []

    @property
    def supports_listing(self) -> bool:
        return not self.url.scheme.startswith("http")

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            with _wrap_request_errors(self.url / key):
                content = await super().get(key, prototype, byte_range)
        except AccessDeniedError as error:
            if not _METADATA_KEY_PATTERN.search(key):
                raise
            self.denied_errors.append(error)
            return None
        if content is None:
            self.missing_keys.add(key)
        return content


async def _fetch_version(url: RemotePath) -> str | None:
    host_url = url.with_segments(*url.parts[:2])
    key = "/".join(url.parts[2:])
    client = _create_client(str(host_url), url.credentials)
    with _wrap_request_errors(url):
        try:
            metadata = await obstore.head_async(client, unquote(key))
            timestamp = metadata["last_modified"].timestamp()  # 0 if the server sends none
            if metadata["e_tag"] or timestamp:
                return f"{key} {metadata['size']} {metadata['e_tag'] or timestamp}"
            response = await obstore.get_async(client, unquote(key))
            return f"{key} {xxhash.xxh3_64_hexdigest(await response.bytes_async())}"
        except FileNotFoundError:
            return None


def fetch_versions(urls: Sequence[RemotePath]) -> list[str | None]:
    """Return for each of `urls` a text that changes with its content, or None if it is missing.

    A file is downloaded only if its server sends neither an ETag nor a modification time.
    """

    async def fetch_batch(batch: Sequence[RemotePath]) -> list[str | None]:
        return await asyncio.gather(*map(_fetch_version, batch))

    batches = batched(urls, _MAX_CONCURRENT_REQUESTS, strict=False)
    return [version for batch in batches for version in sync(fetch_batch(batch))]
