"""Comparing the versions of libraries."""

import operator
from importlib import metadata
from typing import Any

from packaging.version import Version

from paceline.config.errors import InvalidValueError

_OPERATIONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    "<": operator.lt,
}


def compare_versions(library_or_version: Any, operation: str, requirement_version: str) -> bool:
    if operation not in _OPERATIONS:
        raise InvalidValueError(f"operation is {operation!r}, but must be one of {', '.join(_OPERATIONS)}.")
    version = (
        Version(metadata.version(library_or_version)) if isinstance(library_or_version, str) else library_or_version
    )
    return bool(_OPERATIONS[operation](version, Version(requirement_version)))


def is_torch_version(operation: str, version: str) -> bool:
    return compare_versions("torch", operation, version)
