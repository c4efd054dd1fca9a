"""The HTTP connection to the receiver. It is imported on use, as `requests` is slow to load."""

from typing import Any

import requests

from spanvet.sdk._settings import otlp_variable


class Connection(requests.Session):
    """Follows OpenTelemetry's variables for certificates. HTTP_PROXY does not carry local traffic off the machine."""

    def __init__(self, *, is_local: bool, has_authorization: bool) -> None:
        super().__init__()
        self._is_local = is_local
        if has_authorization:
            self.auth = lambda request: request  # else an entry in ~/.netrc would replace the header
        if certificate := otlp_variable("CLIENT_CERTIFICATE"):
            self.cert = (certificate, key) if (key := otlp_variable("CLIENT_KEY")) else certificate

    def merge_environment_settings(self, *args: Any, **kwargs: Any) -> Any:
        settings = super().merge_environment_settings(*args, **kwargs)
        if authority := otlp_variable("CERTIFICATE"):
            settings["verify"] = authority  # else REQUESTS_CA_BUNDLE would win
        if self._is_local:
            settings["proxies"] = {}
        return settings
