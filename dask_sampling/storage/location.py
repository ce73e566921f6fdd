"""Where a file or folder is, as a small picklable address that never shows a secret."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_LOCAL_SCHEME = re.compile(r"^(file|local)://")


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path or a URL. Keys name the objects below it, and ``""`` names itself.

    With ``archive`` set, it is a zip file and keys name its members.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    archive: bool = False

    @classmethod
    def of(
        cls, source: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> Location:
        text = _LOCAL_SCHEME.sub("", os.fsdecode(source))
        if _SCHEME.match(text):
            return cls(text, dict(options or {}))
        # Not abspath: it would drop "link/..", which the system resolves to another folder.
        path = os.path.expanduser(text)
        return cls(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))

    @property
    def remote(self) -> bool:
        return _SCHEME.match(self.url) is not None

    def name(self, key: str = "") -> str:
        """Return the address of ``key`` for people to read, without credentials."""
        shown = self.url
        if self.remote:
            shown = re.sub(r"(?<=://)[^/]*@", "", re.sub(r"\?.*", "", shown, flags=re.DOTALL))
        return f"{shown.rstrip('/')}/{key}" if key else shown

    def digest(self) -> str:
        """Return a hash that tells locations apart, those of two endpoints included."""
        options = sorted((key, repr(value)) for key, value in self.options.items())
        return hashlib.sha256(repr((self.url, options, self.archive)).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Location({self.name()!r})"
