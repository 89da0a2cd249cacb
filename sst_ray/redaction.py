"""Removes passwords, tokens and signatures from the URLs in a text."""

import re

MARK = r"signed-[0-9a-f]{16}"  # stands for the secret in an address that `stores.addresses` has taken it from
_HARMLESS = re.compile(r"(?i)(?:(?:split|download|dl|raw|alt|version|versionid|generation)=[^&?]*(?:[&?]|$))*")
_REST = r"""[^\s"]*?(?=[.,:;)'\]]*(?:[\s"]|$))"""  # of a URL, without the punctuation of the sentence around it
# A password may hold a slash, and a path may hold an @, so each form needs a reason to be taken for a password.
_PASSWORD = re.compile(
    r"""(?ix) ://(?!\[|arn:) (?:
      [^/\s:?]* : (?!\d+/) \S*@                              # a port is a number
    | (?:(?<=s3://)|(?<=s3a://)|(?<=gs://)) [^/\s:]* : \S*@  # a bucket has no port
    | (?:(?<=http://)|(?<=https://)) (?!localhost\b) [^/.\s@]* / [^?\s]*@
      (?=(?:[\w-]+(?:\.[\w-]+)+|localhost)(?::\d+)?/)        # the host's name follows the @, and not the ://
    )"""
)
# In these protocols, what stands before an @ is a container or a user's name.
_NAMES = r"(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)(?<!az)(?<!ftp)(?<!ssh)(?<!hdfs)(?<!smb)"
_USER = re.compile(rf"{_NAMES}://(?!{MARK}@)[^/\s?]*@")
_WEB_QUERY = re.compile(rf"(?i)(https?:/[^\s?]*)\?({_REST})")
_SECRET_QUERY = re.compile(
    rf"(?i)\?(?:[^\s?]*&)?[\w-]*(?:sig|signature|token|key|keyid|secret|credential|password|auth)={_REST}"
)


def has_password(url: str) -> bool:
    return _PASSWORD.search(url.replace(" ", "%20")) is not None


def is_harmless(query: str) -> bool:
    """Any parameter of a web address may be a secret, so only a few well-known ones are shown."""
    return _HARMLESS.fullmatch(query) is not None


def redacted(text: str) -> str:
    if "@" in text:
        text = _USER.sub("://", _PASSWORD.sub("://", text))
    if "?" in text:
        text = _WEB_QUERY.sub(lambda url: url[0] if is_harmless(url[2]) else url[1], text)
        text = _SECRET_QUERY.sub("", text)
    return text
