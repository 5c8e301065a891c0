"""Recognise environment values that must not be written anywhere."""

import re
from collections.abc import Iterable, Mapping

HIDDEN = "<hidden>"

# Whole words, or TOKENIZERS_PARALLELISM and NCCL_IB_PKEY would be secrets too.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY)(_|\d*$)"
    r"|(^|_)(KEYS?|PASS|PAT|AUTH|COOKIE)(_|\d*$)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"\b(hf_|gh[opsu]_|github_pat_|glpat-|nvapi-|sk-|xox[abp]-|AKIA)[\w-]{16,}"
    r"|://[^/\s:@]+:[^/\s@]+@|PRIVATE KEY-----"
)
# Shorter values, such as USE_AUTH=1, would match ordinary text everywhere.
_SHORTEST_SEARCHABLE = 6


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def secret_values(environment: Mapping[str, str], names: Iterable[str] = ()) -> list[str]:
    """The values to search text for: those that look secret, and those of `names`."""
    named = set(names)
    found = (v for name, v in environment.items() if name in named or looks_secret(name, v))
    return sorted({v for v in found if len(v) >= _SHORTEST_SEARCHABLE}, key=len, reverse=True)


def hide(text: str, values: Iterable[str]) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    return text
