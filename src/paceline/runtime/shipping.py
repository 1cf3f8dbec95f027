"""Pickling a function, with all that it uses, for another process of the same Python."""

import io
import marshal
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.from_main: dict[str, Any] = {}
        """The classes and functions met so far that plain pickle would look for in `__main__`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and so the lines of a traceback
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and vars(sys.modules["__main__"]).get(value.__name__, ...) is value:
            self.from_main[value.__name__] = value
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
