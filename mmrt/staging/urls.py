"""Which parts of a URL are secrets, and which say what file it is."""

from __future__ import annotations

import re
from urllib.parse import unquote

# A colon that no port follows starts a password, even one with a bare "/" in it.
_CREDENTIALS = r"(?<=://)(?:[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^?]*?@(?![^/?#]*@)|[^/?#]*@)"
_QUERY = r"[?#].*?(?=::\w+://|$)"
_CACHES = r"(?:^|(?<=::))(?:simplecache|filecache|blockcache|cached)(?:://)?::"

# The keys of a query that sign it, and those that come with a signature, at AWS, Google, Azure, Alibaba and most CDNs.
_SIGNATURE = r"(x-\w+-|q-|temp_url_)?sig(nature)?|hmac|hdnts|__token__"
_TERMS = (
    r"(x-\w+-)?(algorithm|credential|date|expires|signedheaders|security-token|signature-version)|temp_url_expires"
    r"|(aws|oss)accesskeyid|googleaccessid|policy|key-pair-id|keyname|exp|nonce"
    r"|s(e|t|p|v|r|s|i|rt|pr|ip|dd|cid|aoid|uoid)|sk(oid|tid|t|e|s|v)"
)
_TOKEN = r"(access_|auth_|private_)?token|auth|jwt|api_?key"
_FILE_NAME = r"[^/]\.(?!(php|aspx?|ashx|jsp|cgi|do)$)\w+$"


def links_of(source: str) -> list[str]:
    """Split a chain of URLs, such as fsspec's zip://member::https://host/archive."""
    return re.split(r"::(?=\w+://)", source)


def without_secrets(source: str) -> str:
    """Return a URL without its user, password and query. A path is returned as it is."""
    if "://" not in source:
        return source
    return "::".join(re.sub(_QUERY, "", re.sub(_CREDENTIALS, "", link), flags=re.DOTALL) for link in links_of(source))


def without_caches(source: str) -> str:
    """Take fsspec's own caches out of a chain. They would hold a second copy, and serve it when it is out of date."""
    return re.sub(_CACHES, "", source) if "://" in source else source


def scrubbed(text: str) -> str:
    return re.sub(r"\w+://[^\s'\"]+", lambda url: without_secrets(url[0]), text)


def address_of(source: str) -> str:
    """Return what tells a URL's file from any other: its user and its query, but no password and no signature.

    Those must not be guessable from a hash in a file's name, and change while the file does not.
    """
    if "://" not in source:
        return source
    source = re.sub(_CREDENTIALS, lambda found: found[0].partition(":")[0].rstrip("@") + "@", source)
    return "::".join(map(_unsigned, links_of(source)))


def _unsigned(url: str) -> str:
    """A key that is not known stays, as it may name the file. So does a token, unless the path has named one."""
    place, _, query = url.partition("?")
    pairs = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in query.split("&") if pair]
    names_file = re.search(_FILE_NAME, place.partition("://")[2].partition("/")[2])
    signing = f"{_SIGNATURE}|{_TOKEN}" if names_file else _SIGNATURE
    if not any(re.fullmatch(signing, key) for key, _ in pairs):
        return url
    kept = "&".join(pair for key, pair in pairs if not re.fullmatch(f"{signing}|{_TERMS}", key))
    return f"{place}?{kept}" if kept else place
