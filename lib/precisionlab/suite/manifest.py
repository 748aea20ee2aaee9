"""manifest.json, from which every other summary of a run is derived. docs/results.md describes the format."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precisionlab.errors import InputError

SCHEMA_VERSION = 1

Entry = dict[str, Any]

_ATTEMPT: dict[str, Any] = {"title": str, "seconds": int | float, "finished": str, "profile": str}
_ATTEMPT |= dict.fromkeys(["warnings", "skips"], list)
_ATTEMPT |= dict.fromkeys(["parameters", "hardware", "versions", "environment", "digest"], dict)
_RESULT = _ATTEMPT | dict.fromkeys(["headlines", "claims", "tables", "figures"], list)


def to_json(entries: Mapping[str, Entry]) -> bytes:
    manifest = {"schema_version": SCHEMA_VERSION, "notebooks": entries}
    return json.dumps(manifest, indent=1, ensure_ascii=False).encode(errors="replace") + b"\n"


def good_result(entry: Entry) -> Entry | None:
    """The result whose files are in the folder: the entry itself, or after a failure the one that was kept."""
    return entry if entry.get("status") == "ok" else entry.get("kept")


def files_of(name: str, result: Entry) -> list[str]:
    return [f"{name}.ipynb", f"{name}.html", *(item["file"] for item in result["tables"] + result["figures"])]


def read_manifest(path: Path) -> dict[str, Entry]:
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["schema_version"]) <= SCHEMA_VERSION:
            for name, entry in manifest["notebooks"].items():
                _check(name, entry)
            return dict(manifest["notebooks"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged, or not precisionlab's ({cause}). Choose another folder.") from None
    raise InputError(f"{path} has format {version}, and this release reads {SCHEMA_VERSION}. Upgrade precisionlab.")


def _check(name: str, entry: Entry) -> None:
    result = good_result(entry)
    parts: list[tuple[Entry, Mapping[str, Any]]] = [(result, _RESULT)] if result else []
    if entry["status"] != "ok":
        parts.append((entry, _ATTEMPT | {"error": str, "details": str}))
    for part, fields in parts:
        if wrong := [field for field, kind in fields.items() if not isinstance(part[field], kind)]:
            raise TypeError(f"{wrong[0]} of {name} has the wrong type")
    # A run deletes the files of a result that it replaces, so none may lie outside the folder.
    for file in files_of(name, result) if result else ():
        if not re.fullmatch(r"(tables/|figures/)?\w[^/]*", file):
            raise ValueError(f"it names the file {file}")
