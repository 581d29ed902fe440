"""Says what to install where a feature needs a package that not every install has."""

from importlib import metadata
from importlib.util import find_spec

from packaging.version import Version

from handler_core.errors import LoadError


def require(module: str, extra: str, feature: str, version: str = "") -> None:
    """Raise unless the module is there, in at least this version. A trainer's environment may hold an older one."""
    if not find_spec(module) or (version and Version(metadata.version(module)) < Version(version)):
        module += f" {version} or newer" if version else ""
        project = "handler-lab" if any(metadata.distributions(name="handler-lab")) else "."
        raise LoadError(f'{feature} needs {module}: pip install "{project}[{extra}]"')
