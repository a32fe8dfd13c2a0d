"""URLs as paths, so that a remote image has a name, a directory and a record like a local one."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

# `Path` collapses the two slashes after the scheme, and uses backslashes on Windows.
_SCHEME_PATTERN = re.compile(r"(https?|s3|gs|az):[/\\]+", re.IGNORECASE)
# The second alternative accepts a password with an unescaped "/", "?" or "#", but not a port.
_USER_INFO_PATTERN = re.compile(r"([^/?#]*|[^/?#:\[]*:(?!\d+/).*)@")


class Credentials(NamedTuple):
    """The parts of a URL that may be secret. Each is "" if the URL lacks it."""

    user_info: str = ""  # "user:password", percent-encoded
    query: str = ""

    def __repr__(self) -> str:
        return "Credentials(...)"


class RemotePath(Path):
    """A URL. Its text and its parts omit `credentials`, so no output or message can have them.

    The methods of `Path` send no request. Use `parse_location` to create one.
    """

    credentials = Credentials()

    def __str__(self) -> str:
        return "//".join([*self.parts[:1], "/".join(self.parts[1:])])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts, {"credentials": self.credentials}

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        """Return a derived path, which has the credentials only if it is on the same host."""
        path = type(self)(*segments)
        if path.parts[:2] == self.parts[:2]:
            path.credentials = self.credentials
        return path

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Return True: only reading a URL can tell a deleted image from a network failure."""
        return True


def is_url(location: str | Path) -> bool:
    """Return whether `location` is the URL of a web server or an object store."""
    return _SCHEME_PATTERN.match(str(location)) is not None


def parse_location(location: str | Path) -> Path:
    """Return a `RemotePath` if `location` is a URL, and else a path with `~` expanded.

    >>> str(parse_location("https://user:password@example.org/brain.zarr/?token=secret"))
    'https://example.org/brain.zarr'
    """
    if isinstance(location, RemotePath):
        return location
    if not (scheme_match := _SCHEME_PATTERN.match(str(location))):
        return Path(location).expanduser()
    text = str(location)[scheme_match.end() :].replace("\\", "/")
    user_info = match[1] if (match := _USER_INFO_PATTERN.match(text)) else ""
    address, _, query = text[match.end() if match else 0 :].partition("#")[0].partition("?")
    path = RemotePath(f"{scheme_match[1].lower()}:/{address}")
    path.credentials = Credentials(user_info, query)
    return path
