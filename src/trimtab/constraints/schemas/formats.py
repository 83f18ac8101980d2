"""What each `format` comes to. Where a format is hard to spell, a common part of it stands for the whole."""

from __future__ import annotations

from typing import Any

# llguidance's own dates have a year 0, and a 29th of February in every year.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^(?:{_YEAR}-(?:0[013-9]|1|02-[01]|02-2[0-8])|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_NO_LEAP_SECOND = "[0-9]{2}:[0-9]{2}:[0-5]"  # Few parsers take one.

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_PATH = rf"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_RELATIVE_URI = rf"/?(?:{_PATH}+/?)*(?:\?(?:{_PATH}|[:/?])*)?(?:#(?:{_PATH}|[:/?])*)?"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_IPV4_INTERFACE = rf"(?:{_OCTET}\.){{3}}{_OCTET}(?:/(?:3[0-2]|[12]?[0-9]))?"


def _whole(pattern: str) -> dict[str, Any]:
    return {"pattern": f"^(?:{pattern})$"}


def _uuid(version: int) -> dict[str, Any]:
    return _whole(f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}")


_BASE64 = _whole("(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
_BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, _whole(_RELATIVE_URI)]}

# Each as a schema for llguidance.
FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in _BUILT_IN},
    "date": {"format": "date", "pattern": _REAL_DATE},
    "time": {"format": "time", "pattern": f"^{_NO_LEAP_SECOND}"},
    "date-time": {"format": "date-time", "pattern": f"{_REAL_DATE}[^:]*{_NO_LEAP_SECOND}"},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": _whole(rf"(?:[A-Za-z0-9._~!$&()*+,;=@:/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+(?:,\w+)*\}})*"),
    "json-pointer": _whole(_POINTER),
    "relative-json-pointer": _whole(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"),
    # The rest are pydantic's, zod's and OpenAPI's.
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path")},
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": _whole("(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}(?:==)?|[A-Za-z0-9_-]{3}=?)?"),
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "ipv4interface": _whole(_IPV4_INTERFACE),
    "multi-host-uri": {"format": "uri"},
    "name-email": {"format": "email"},
}

# These are checked as the value closes; `validation` has a test for each.
CHECKED_FORMATS = ("regex", "json-string", "ipv4network", "ipv6network", "ipvanynetwork")
