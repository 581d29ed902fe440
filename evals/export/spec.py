"""All that an export must carry to write what was evaluated."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evals.runs.records import Origin
from evals.sets import ParameterSet
from handler_core.errors import RequestError
from handler_core.model_info import ModelInfo
from handler_core.params import BASE, FILTERS, resolve


@dataclass(frozen=True)
class ExportSpec:
    model: ModelInfo
    origin: Origin
    chosen: ParameterSet
    with_weights: bool = True  # whether an adapter in a folder may be copied; a visitor gets no weights

    def __post_init__(self) -> None:
        if self.origin.endpoint:
            raise RequestError("This run was made on an endpoint, so its model and its defaults are not known.")

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """Neutral values are stated too, so that no default of the model or of transformers can take their place."""
        params = resolve(self.model.defaults, self.chosen.parameters)
        stated = {"max_new_tokens", "temperature", *FILTERS[:2], *self.model.defaults, *params.changed()}
        return params.model_dump(mode="json", include=stated - {"seed"})

    @property
    def adapter(self) -> tuple[str, str] | None:
        """The name and the source of the adapter that is used, unless the model is that adapter itself."""
        name = self.parameters.get("adapter", BASE)
        return (name, self.origin.adapters[name]) if name in self.origin.adapters else None

    @property
    def profile(self) -> dict[str, Any]:
        system = {"string_input": "user", "system_prompt": self.chosen.system} if self.chosen.system else {}
        parameters = dict(self.parameters)
        if not parameters["temperature"]:  # said this way, a request can still ask to sample
            del parameters["temperature"]
            parameters["do_sample"] = False
        return self.origin.profile | system | {"parameters": parameters}
