"""All HTTP routes, for any Starlette app."""

from starlette.middleware import Middleware
from starlette.routing import Route

from handler_core.core import Core
from handler_core.serving.http import BodyLimit
from handler_core.serving.monitoring import monitoring_routes
from handler_core.serving.openai import openai_routes
from handler_core.serving.tgi import tgi_routes


def routes(core: Core) -> list[Route]:
    return [*tgi_routes(core), *openai_routes(core), *monitoring_routes(core)]


def middleware(core: Core) -> list[Middleware]:
    return [Middleware(BodyLimit, limits=core.settings)]
