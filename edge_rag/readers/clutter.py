"""Folders that programs fill, and that hold nobody's documents."""

import os
import sys
from collections.abc import Set

DEPENDENCIES = "installed packages or build cache"
SYSTEM = "macOS package or Library"

_DEPENDENCY_FOLDERS = {"node_modules", "bower_components", "jspm_packages", "site-packages", "dist-packages"}
# A virtual environment may have any name, and is known by what it holds.
_DEPENDENCY_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_PACKAGES = (
    *(".photoslibrary", ".photolibrary", ".aplibrary", ".musiclibrary", ".tvlibrary", ".imovielibrary", ".fcpbundle"),
    *(".logicx", ".lrdata", ".xcodeproj", ".xcworkspace", ".xcassets", ".xcarchive", ".xcframework", ".framework"),
    *(".dsym", ".kext", ".sparsebundle", ".backupbundle", ".vmwarevm", ".pvm", ".utm", ".app", ".appex", ".bundle"),
    *(".plugin", ".prefpane"),
)
_LIBRARY_MARKS = {"Application Support", "Caches", "Containers", "Keychains", "Preferences"}


def kind_of(folder: str, names: Set[str]) -> str | None:
    """`names` are its entries. A Library folder of books is not the system's."""
    name = os.path.basename(folder)
    if name.lower() in _DEPENDENCY_FOLDERS or not names.isdisjoint(_DEPENDENCY_MARKS):
        return DEPENDENCIES
    if name != "Library":
        return SYSTEM if name.lower().endswith(_PACKAGES) else None
    is_own = sys.platform == "darwin" and os.path.dirname(folder) == os.path.realpath(os.path.expanduser("~"))
    return SYSTEM if is_own or not names.isdisjoint(_LIBRARY_MARKS) else None
