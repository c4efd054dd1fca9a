"""What redaction leaves in place of a value, such as `[email:h3fa2c1d9e07b4a61]`.

The label says which rule took the value, and after each `+` a kind of personal data that the value held. The digest is
keyed, and the same for the same value wherever it stands. Checks read it as an id.
"""

import hashlib

from spanvet.personal_data import ALWAYS_FOUND, NOUNS

BY_KEY = "redacted"  # the label of a value that was taken for its key
DIGITS = "digits"  # that of a number which a card could have, though it is called something else
LABEL = r"[a-z][a-z0-9_]{0,39}"
DIGEST = r"h[0-9a-f]{16}"
PATTERN = rf"\[({LABEL}(?:\+{LABEL})*):({DIGEST})\]"


def of(*labels: str) -> str:
    """A pattern for the placeholders that have one of these labels first."""
    return rf"\[(?:{'|'.join(labels)})(?:\+{LABEL})*:{DIGEST}\]"


OF_KEY = of(BY_KEY)
OF_EMAIL = of("email")
# An id such as ann_lee_12 may have been read from an address, which is now a placeholder.
PART_OF_EMAIL = r"^[a-z]{3,}[0-9._][a-z0-9._+-]*$"
_OF_NUMBERS = [kind for kind in NOUNS if kind not in ALWAYS_FOUND]
OF_NUMBER = of(*_OF_NUMBERS)
# The same value may stand elsewhere as it was, or within another placeholder.
UNEVEN = of(BY_KEY, DIGITS, "secret", *_OF_NUMBERS)


def digest(key: bytes, value: str) -> str:
    return "h" + hashlib.blake2b(value.encode(errors="surrogatepass"), key=key, digest_size=8).hexdigest()
