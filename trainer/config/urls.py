"""Tells URLs from paths, and checks that of the remote tier."""

import re
from urllib.parse import urlsplit


def is_url(text: str) -> bool:
    return bool(re.match("[a-z][a-z0-9+.-]*://.", text))


def is_plain(text: str) -> bool:
    """Whether it is a URL that holds no credentials, and that means the same place in every process."""
    if not is_url(text) or not text.isprintable():
        return False
    parts = urlsplit(text)
    is_relative = parts.scheme in ("file", "local") and bool(parts.netloc)
    return not (parts.password or "?" in text or "#" in text or is_relative or parts.scheme == "memory")
