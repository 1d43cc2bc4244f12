"""Says which releases of a package warpfit works with.

A release newer than any that was tested is supported: what warpfit relies on is probed, and a
feature whose probe fails is left to stock.
"""

import re
from importlib import metadata
from typing import NamedTuple


class Support(NamedTuple):
    """Describes the supported releases of one package."""

    package: str
    since: str  # This release and all later ones.
    newest_tested: str
    older_series: tuple[str, ...] = ()  # Such as "4.57", with all its patch releases.

    def __str__(self) -> str:
        return ", and ".join([*self.older_series, f"{self.since} and later"])

    def installed(self) -> str | None:
        """Returns the installed version, without importing the package."""
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return None

    def includes(self, version: str) -> bool:
        """Tells whether this release is supported."""
        series = _series(version)
        return series >= _series(self.since) or series in map(_series, self.older_series)

    def is_untested(self, version: str) -> bool:
        """Tells whether this release is newer than any that was tested."""
        return _series(version) > _series(self.newest_tested)

    def objection(self) -> str | None:
        """Says what to install if the installed release is not supported."""
        version = self.installed()
        if version is None or self.includes(version):
            return None
        return (
            f"{self.package} {version} is not supported: warpfit needs {self}. "
            f"Run `pip install '{self.package}>={self.since}'`"
        )


TORCH = Support("torch", since="2.8", newest_tested="2.16")


def _series(version: str) -> tuple[int, ...]:
    """Reads the major and the minor number, so that a nightly build counts as its release."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
