"""Numbers and foreign text, as a reader should see them."""

import json
import math
import time
from typing import Any


def printable(text: str, most: int = 300) -> str:
    """On one line, with control characters spelt out, so that it can neither drive a terminal nor reorder a page."""
    clipped = text if len(text) <= most else f"{text[: most - 3]}..."
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in clipped)


def show_setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def show_number(value: float) -> str:
    if not math.isfinite(value):
        return json.dumps(float(value))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def show_seconds(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.{0 if seconds >= 10 * size else 1}f} {unit}"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.{0 if seconds >= 10 else 1}f} s"


def show_moment(epoch_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(epoch_seconds))


def counted(number: float, one: str) -> str:
    return f"{number:,.0f} {one if number == 1 else one + 's'}"
