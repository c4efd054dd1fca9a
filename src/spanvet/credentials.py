"""Tells secrets by their name and by their look. Only the standard library is used."""

import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

MASK = "[masked]"


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# A name is judged by its last word, so `db_password` is a secret and `password_length` is not.
_SECRET_ENDINGS = (
    *("password", "passwords", "passwd", "passphrase", "passcode", "secret", "secrets", "credential", "credentials"),
    *("apikey", "accesskey", "secretkey", "privatekey", "apitoken", "authtoken", "accesstoken", "refreshtoken"),
)
_SECRET_WORDS = _set("auth authorization bearer cookie cookies creds cvc cvv jwt otp pin pw pwd totp")
_FORM_WORDS = _set("b64 base64 confirm confirmation hash header hex json pem plain raw str string text value")
_SECRET_KINDS = _set("access admin api auth encryption license master private refresh secret signing ssh subscription")
_HARMLESS_KEYS = _set("cache dedup foreign idempotency issue object partition primary public routing row s3 sort")
_HARMLESS_TOKENS = _set("bos continuation cursor eos first last max next pad page pagination per stop sync")

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{20,}")

# Each pattern runs only on text that holds one of its hints, which keeps long prose cheap. Group 1, if any, is kept.
_LOOKS = [
    (("sk-",), r"\bsk-(?=[\w-]{0,80}\d|[\w-]{32})[\w-]{16,}"),
    (("k_live_", "k_test_", "whsec_"), r"\b(?:[sr]k_(?:live|test)|whsec)_\w{10,}"),
    (("ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-"), r"\b(?:gh[posu]_|github_pat_|glpat-)[\w-]{20,}"),
    (("hf_", "gsk_"), r"\b(?:hf|gsk)_[A-Za-z0-9]{30,}"),
    (("xox",), r"\bxox[abeprs]-[\w-]{10,}"),
    (("AKIA", "ASIA"), r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    (("AIza",), r"\bAIza[\w-]{35}"),
    (("eyJ",), r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"),
    (("PRIVATE KEY",), r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z)"),
    (("earer ",), r"\b([Bb]earer )(?=[\w.~+/-]{0,80}\d|[\w.~+/-]{24})[\w.~+/-]{8,}=*"),
    (("Basic ", "Token "), r"(?i)(authorization\W{1,6}(?:Basic|Token) )[\w+/-]+=*"),
    (("ookie: ",), r"\b([Cc]ookie: )[\w.-]+=[^\s;\"'\\]*(?:; ?[^\s;\"'\\]+)*"),
    (("hooks.slack.com/",), r"(hooks\.slack\.com/(?:services|triggers|workflows)/)[\w/-]{10,}"),
    (("://",), r"(://[^\s:/@\"']{0,200}:)[^\s/\"']{1,200}(?=@)"),
]
_HINTED = [(hint, re.compile(pattern)) for hints, pattern in _LOOKS for hint in hints]
# One character is found much faster than a word, so hints are grouped by their first that is no small letter.
_SIGNS = {hint: next((char for char in hint.strip() if not char.islower()), hint) for hint, _ in _HINTED}
_BY_SIGN = [(sign, [look for look in _HINTED if _SIGNS[look[0]] == sign]) for sign in dict.fromkeys(_SIGNS.values())]
_SHORTEST_SECRET = 7  # as in pwd=123

_PAIR = re.compile(r"(?<![\w-])([\w-]{2,64}+)(\\?[\"']?[ \t]{0,16}+[:=][ \t]{0,16}+)")
_PAIR_VALUE = re.compile(r"\"((?:[^\"\\\n]|\\.)+)\"|'([^'\n]+)'|\\\"([^\"\n]+)\\\"|([^\s\"'\\&,;()\[\]{}<>]+)")
_NAME_HINTS = _set("passw passph passc secret cred key token auth bearer cookie cv jwt otp pin pw")
# For a regular expression engine to run over whole columns: what matches neither holds and names no secret.
MAYBE_NAME = f"(?i:{'|'.join(sorted(_NAME_HINTS))})"
_COMMON_HINTS = {"://": r"://[^\s@]*@", **dict.fromkeys(["Basic ", "Token "], "(?i:authorization)")}
_MAYBE_LOOKS = [_COMMON_HINTS.get(hint, re.escape(hint)) for hint, _ in _HINTED]
MAYBE = "|".join([*_MAYBE_LOOKS, rf"{MAYBE_NAME}[\w-]*\\*[\"']?\s*[:=]"])


def words_of(name: str) -> tuple[str, ...]:
    """The same for `apiKey`, `API_KEY` and `api-key`."""
    return tuple(word.lower() for word in _WORD.findall(name))


class Secrets:
    """The rules for masking, with the user's own names: `also` are masked, `never` are not."""

    def __init__(self, also: Iterable[str] = (), never: Iterable[str] = ()) -> None:
        self._also = {words_of(name) for name in also} - {()}
        self._never = {words_of(name) for name in never}
        self._name_hints = (*_NAME_HINTS, *(words[-1] for words in self._also))
        self._verdict = lru_cache(maxsize=4096)(self._judge)

    def named(self, name: str, value: object) -> bool:
        """Whether `value` is a secret, given that it is called `name`."""
        verdict = self._verdict(name[-100:])
        if verdict is None:
            return isinstance(value, str) and _RANDOM.fullmatch(value) is not None
        return verdict and value is not None and not isinstance(value, bool)

    def is_harmless(self, name: str) -> bool:
        """Whether no value of this name is a secret."""
        return self._verdict(name) is False

    def _judge(self, name: str) -> bool | None:
        """None for a `key` that may as well be a dictionary's: its value decides."""
        words = words_of(name)
        if not words or words in self._never:
            return False
        if any(words[-len(own) :] == own for own in self._also):
            return True
        while len(words) > 1 and words[-1] in _FORM_WORDS:
            words = words[:-1]
        last, kinds = words[-1].rstrip("0123456789"), set(words[:-1])
        if last == "token":
            return kinds.isdisjoint(_HARMLESS_TOKENS) or not kinds.isdisjoint(_SECRET_KINDS)
        if last in ("key", "keys", "tokens") and not kinds.isdisjoint(_SECRET_KINDS):
            return True
        if last == "key":
            return None if kinds.isdisjoint(_HARMLESS_KEYS) else False
        return last in _SECRET_WORDS or last.endswith(_SECRET_ENDINGS)

    def may_name_one(self, text: str) -> bool:
        """A quick test for whether `text` could hold a secret's name followed by its value."""
        if ":" not in text and "=" not in text:
            return False
        return any(map(text.lower().__contains__, self._name_hints))

    def scrub(self, text: str, mask: Callable[[str], str] = lambda _: MASK) -> str:
        """Mask well-known kinds of keys, passwords in URLs, and pairs such as `password=hunter2`."""
        if len(text) < _SHORTEST_SECRET:
            return text

        def masked(found: re.Match[str]) -> str:
            kept = found[1] if found.lastindex else ""
            return kept + mask(found[0][len(kept) :])

        for sign, looks in _BY_SIGN:
            if sign in text:
                for hint, pattern in looks:
                    if hint in text:
                        text = pattern.sub(masked, text)
        return self._scrub_pairs(text, mask) if self.may_name_one(text) else text

    def _scrub_pairs(self, text: str, mask: Callable[[str], str]) -> str:
        pieces, done, read = [], 0, 0
        for pair in _PAIR.finditer(text):
            name, sign = pair.groups()
            if pair.start() < read or self.is_harmless(name):
                continue
            if not (found := _PAIR_VALUE.match(text, pair.end())):
                continue
            group = found.lastindex or 0
            value = found[group]
            is_bare = value == found[0]
            is_prose = is_bare and ":" in sign and value.rstrip(".!?").isalpha()  # "Password: must be long"
            if not is_prose and self.named(name, value):
                pieces += [text[done : found.start(group)], mask(value)]
                done = read = found.end(group)
            elif is_bare and not is_prose:
                read = found.end()  # reading it again for each pair inside it would take quadratic time
        return "".join(pieces) + text[done:]


_USUAL = Secrets()
_SHORTEST_KNOWN = 6  # a shorter value, such as "true", may stand in a message by chance
_ADDRESS = re.compile(r"(\w://)(?:[^\s/'\"]*@)?([^\s/?#'\"]*)[^\s'\"]*")


def without_secrets(message: str, known: Iterable[str] = ()) -> str:
    """A message that quotes others, fit to show or store.

    It loses what looks like a secret, the `known` ones, and the values of the environment's secret variables.
    """
    own = [value for name, value in os.environ.items() if _USUAL.named(name, value) and not value.startswith("/")]
    for secret in sorted({*map(str.strip, known), *map(str.strip, own)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_KNOWN:
            message = message.replace(secret, MASK)
    return _USUAL.scrub(message)


def hosts_only(message: str) -> str:
    """With each address cut to its host, since a login, a path or a query may be the secret."""
    return _ADDRESS.sub(r"\1\2", message)


def is_variable(name: str) -> bool:
    """Whether this is the name of an environment variable, and not a key that was put in its place."""
    words = name.split("_")
    is_random = any(len(word) >= 12 and re.search(r"\d\D|[a-z][A-Z]{2}", word) for word in words)
    return re.fullmatch(r"[A-Za-z_]\w*", name, re.A) is not None and not is_random and _USUAL.scrub(name) == name
