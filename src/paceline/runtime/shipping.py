"""Pickling a function, with all that it uses, for another process of the same Python."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and so the lines of a traceback
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump(value: Any, file: Any) -> None:
    _Pickler(file).dump(value)


def dumps(value: Any) -> bytes:
    dump(value, file := io.BytesIO())
    return file.getvalue()
