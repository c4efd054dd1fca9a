"""What redaction leaves in place of a value, such as `[email:h3fa2c1d9e07b4a61]`.

The label says which rule took the value, and after each `+` a kind of personal data that the value held. The digest is
keyed, and the same for the same value wherever it stands. Checks read it as an id.
"""

import hashlib

BY_KEY = "redacted"  # the label of a value that was taken for its key
LABEL = r"[a-z][a-z0-9_]{0,39}"
DIGEST = r"h[0-9a-f]{16}"
PATTERN = rf"\[({LABEL}(?:\+{LABEL})*):({DIGEST})\]"


def digest(key: bytes, value: str) -> str:
    return "h" + hashlib.blake2b(value.encode(errors="surrogatepass"), key=key, digest_size=8).hexdigest()
