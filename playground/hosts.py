"""Keeps the web pages that its owner has open away from an app on loopback."""

import os
from fnmatch import fnmatch
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from handler_core.settings import LOOPBACK, Settings, variable_of

# In a hosted notebook, no browser shares the app's loopback, and the host's own proxy asks for a login.
_OF_HOSTED_NOTEBOOKS = (
    *("COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE", "SAGEMAKER_APP_TYPE", "SAGEMAKER_INTERNAL_IMAGE_URI"),
    *("JUPYTERHUB_SERVICE_PREFIX", "CODESPACES"),
)


class HostGuard:
    """Refuses a foreign `Host`, which shows DNS rebinding, and a foreign `Origin`, which shows another site's page."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        is_hosted = any(map(os.environ.get, _OF_HOSTED_NOTEBOOKS))
        self._is_on = settings.is_on_loopback and not (settings.is_public or is_hosted)
        stated = [*settings.allowed_hosts.split(","), os.environ.get("GRADIO_ROOT_PATH", "")]
        self._allowed = [*LOOPBACK, "*.localhost", *filter(None, map(_host_name, stated))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_on and scope["type"] != "lifespan" and (foreign := self._foreign(Headers(scope=scope))):
            text = f"{foreign[:100]} is not this machine. To allow it, name it in {variable_of('allowed_hosts')}."
            return await JSONResponse({"error": text, "detail": text}, 403)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _foreign(self, headers: Headers) -> str:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._is_allowed(host):
            return host
        # A proxy that rewrites the host says which it was asked for. Another site's page cannot set that header.
        is_behind_proxy = origin and _host_name(origin) == _host_name(headers.get("x-forwarded-host", "")) != ""
        return origin if origin and not (is_behind_proxy or self._is_allowed(origin)) else ""

    def _is_allowed(self, address: str) -> bool:
        return any(fnmatch(_host_name(address), pattern) for pattern in self._allowed)


def _host_name(address: str) -> str:
    try:
        return urlsplit(address.strip() if "//" in address else f"//{address.strip()}").hostname or ""
    except ValueError:
        return ""
