"""Takes the secret out of a URL where the user gives it, so that nothing that is stored or printed can hold it.

`https://host/a.tar?sig=SECRET` becomes `https://signed-<hash of the path>@host/a.tar`. The secret stays in memory
under that mark, and is put back only as a request to that host is sent.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sst_ray.errors import InputError
from sst_ray.redaction import MARK, has_password, is_harmless, redacted

_WEB = re.compile(r"(?is)(https?://)(?:([^/?#]*)@)?([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?")
# Parameters that change when a URL is signed again: those of S3, CloudFront, Google and Azure.
_RENEWED = re.compile(
    r"(?i)x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|sig|s[vsprtei]|srt|spr|sip|sk[a-z]+"
)


class Secret(NamedTuple):
    user: str
    query: str


Key = tuple[str, str]  # the mark, and the protocol and host that its secret may be sent to
_secrets: dict[Key, Secret] = {}
_ask: Callable[[Key], Secret | None] = _secrets.get


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def is_signed(url: str) -> bool:
    return bool((parts := _WEB.fullmatch(url)) and re.fullmatch(MARK, parts[2] or ""))


def without_secret(url: str) -> str:
    """The same for a URL that was signed again, so that a run resumes with it. Other secrets are refused."""
    if has_password(url):
        raise InputError(
            f"The {url.partition('://')[0]}:// address holds a password. Remove it and give credentials through the "
            "environment. In a web address, write an @ that is part of the path as %40."
        )
    address, split_mark, split = url.rpartition("?split=") if "?split=" in url else (url, "", "")
    if (parts := _WEB.fullmatch(address)) and not is_signed(address):
        scheme, user, host, path, query = (part or "" for part in parts.groups())
        if user or not is_harmless(query):
            lasting = [pair for pair in query.split("&") if not _RENEWED.fullmatch(pair.partition("=")[0])]
            mark = f"signed-{hashlib.sha256(ascii([path, lasting]).encode()).hexdigest()[:16]}"
            _secrets[mark, scheme.lower() + host] = Secret(user, query)
            url = f"{scheme.lower()}{mark}@{host}{path}{split_mark}{split}"
    if redacted(url) != url:
        raise InputError(
            f"{url} was given with a signature or token, which only a single http:// or https:// address can carry. "
            "Remove it and give credentials through the environment."
        )
    return url


def without_secrets(settings: Any) -> Any:
    """Settings as YAML holds them, with every URL among them passed through `without_secret`."""
    if isinstance(settings, dict):
        return {key: without_secrets(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return type(settings)(map(without_secrets, settings))
    return without_secret(settings) if isinstance(settings, str) and "://" in settings else settings


def with_secret(url: str) -> str:
    """For the request alone."""
    if not (is_signed(url) and (parts := _WEB.fullmatch(url))):
        return url
    scheme, mark, host, path, _ = parts.groups()
    key = mark, scheme + host
    if not (secret := _secrets.get(key) or _ask(key)):
        raise PermissionError("its signature or token is never stored, so the whole address must be given again")
    return scheme + (secret.user and f"{secret.user}@") + host + path + (secret.query and f"?{secret.query}")


def known_secrets() -> dict[Key, Secret]:
    return dict(_secrets)


def ask_for_others(ask: Callable[[Key], Secret | None]) -> None:
    """How a worker gets the secret of an address that another process was given."""
    global _ask
    _ask = ask
