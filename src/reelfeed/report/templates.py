"""What the pages share: their templates, and the filters that keep users' text as text."""

import base64
import hashlib
import re
from collections.abc import Callable, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup, escape
from rich.filesize import decimal

from reelfeed import storage

_MAX_TEXT_CHARACTERS = 1000
_OPTION = re.compile(r"`([^`]{1,60})`|(?<= )(--[a-z][a-z-]{1,24})")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def load_templates(spell: Callable[[str], str] = str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    templates.filters |= {
        "text": _text,
        "abridged": storage.abridged,
        "advice": lambda text: _advice(spell(text)),
        "number": "{:,}".format,
        "percent": lambda share: f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}",
        "size": decimal,
        "time": _time,
        "score": _score,
    }
    return templates


def style_and_script(styles: Sequence[str], *scripts: str) -> dict[str, str]:
    """To put into a page, with the hash by which its security policy allows that script alone."""
    script = "\n".join(map(_asset, scripts))
    return {
        "style": Markup("".join(map(_asset, styles))),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _asset(name: str) -> str:
    return (resources.files("reelfeed.report") / "assets" / name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    """A user's text, of bounded length. Escaping is the template's job."""
    cut = (
        text
        if len(text) <= _MAX_TEXT_CHARACTERS
        else f"{text[:_MAX_TEXT_CHARACTERS]}\u2026 ({len(text):,} characters in all)"
    )
    return _UNPRINTABLE.sub("\ufffd", cut)


def _advice(text: str) -> Markup:
    """Escaped text with its options marked up, so that no line breaks inside one."""
    return Markup(_OPTION.sub(r"<code>\1\2</code>", str(escape(_text(text)))))


def _time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _score(value: float | str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return _text(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
