"""HTML, for the console and for an approval's link. Everything in it is escaped, and only our own script can run."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from outlast.text import visible

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_SHOWN_CHARS = 4000


def render(template: str, /, **values: object) -> tuple[str, dict[str, str]]:
    """The page, and the headers to send it with."""
    policy = (
        f"default-src 'none'; style-src 'sha256-{_digest('style.css')}'; script-src 'sha256-{_digest('live.js')}';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
    headers = {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": policy,
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return _templates().get_template(f"{template}.html").render(values), headers


@cache
def _asset(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _digest(name: str) -> str:
    return base64.b64encode(hashlib.sha256(_asset(name).encode()).digest()).decode()


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader  # slow to import, and most requests want JSON
    from markupsafe import Markup

    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else "" if value is None else value,
    )
    environment.globals["asset"] = lambda name: Markup(_asset(name))
    environment.filters.update(text=pretty, shown=_shown, usd=_usd, span=_span, when=_when, count="{:,}".format)
    return environment


def pretty(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _shown(value: Any) -> str:
    """A message's content, with files only named, and not too long."""
    if isinstance(value, list) and any(isinstance(item, dict) and "media_type" in item for item in value):
        value = "\n".join(
            f"[{item['media_type']}]" if isinstance(item, dict) and "media_type" in item else pretty(item)
            for item in value
        )
    text = pretty(value).replace("\r\n", "\n")
    excess = len(text) - MAX_SHOWN_CHARS
    return f"{text[:MAX_SHOWN_CHARS]}… [{excess:,} more characters]" if excess > 0 else text


def _usd(micros: int | None) -> str:
    return "" if micros is None else f"${micros / 1e6:,.{2 if micros >= 100_000 or not micros else 4}f}"


def _span(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, seconds):.{1 if seconds < 10 else 0}f} s"


def _when(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if time else ""
