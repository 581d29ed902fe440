"""How to read a file."""

from dataclasses import dataclass, field
from functools import cached_property

from evals.datasets.layouts import PROMPT_NAMES
from evals.datasets.paths import root_of
from evals.types.mapping import FieldMapping
from handler_core.profiles import Profile
from handler_core.prompts.fields import field_name, fields_in


@dataclass(frozen=True)
class ReadOptions:
    mapping: FieldMapping = field(default_factory=FieldMapping)  # as far as the user has stated it
    split: str | None = None  # of a dataset; also a workbook's sheet, or a list in a JSON object
    subset: str | None = None
    templates: tuple[str | None, ...] = (None,)  # those of the sets, which every row must fit; None needs a prompt
    replies: tuple[str, ...] = ()  # the fields from which sets take their text
    grouping: tuple[str, ...] = ()  # the fields that name slices or clusters
    encoding: str | None = None
    needs_references: bool = True  # it does not where the user has named the scorers
    limit: int | None = None
    max_rows: int | None = None  # that an eval from the web has room for
    skip_bad_rows: bool = False
    is_test_data: bool = True  # then rows past the limit count for the classes, and what is unclear is asked
    profile: Profile = field(default_factory=Profile)  # how a logged handler request was understood

    @cached_property
    def header_names(self) -> list[str]:
        """A table's header is the row that holds one of these."""
        stated = [name for part in self.mapping.prompt for name in fields_in(part) or [part, root_of(part)]]
        names = [*map(field_name, stated)] or PROMPT_NAMES
        return [name for template in self.templates for name in (fields_in(template) if template else names)]
