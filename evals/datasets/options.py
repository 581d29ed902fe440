"""How to read a file, and the column names that are understood without being told."""

from dataclasses import dataclass, field
from functools import cached_property

from evals.types.spec import AnswerAs
from handler_core.profiles import Profile
from handler_core.prompts.fields import field_name, fields_in

# The parts of one user turn. All that a row has are sent, in this order.
INSTRUCTIONS = ("instruction",)
CONTEXTS = ("context", "passage", "paragraph", "article", "document", "story", "dialogue", "input")
QUESTIONS = ("prompt", "question", "query", "problem", "question_stem")
# The whole input where there is no other; beside a question, its context.
TEXTS = ("text", "sentence", "review", "tweet", "ctx", "goal")
PAIRS = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"))
CONVERSATIONS = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class ReadOptions:
    prompt_field: str | None = None
    reference_field: str | None = None
    id_field: str | None = None
    answer_as: AnswerAs | None = None  # what a multiple-choice answer is
    split: str | None = None  # of a dataset; also a workbook's sheet, or a list in a JSON object
    subset: str | None = None
    templates: tuple[str | None, ...] = (None,)  # those of the sets, which every row must fit; None needs a prompt
    limit: int | None = None
    max_rows: int | None = None  # that an eval from the web has room for
    skip_bad_rows: bool = False
    profile: Profile = field(default_factory=Profile)  # how a logged handler request was understood

    @cached_property
    def header_names(self) -> list[str]:
        """A table's header is the row that holds one of these."""
        known = [*QUESTIONS, *INSTRUCTIONS, *TEXTS, *CONTEXTS, *CONVERSATIONS, "inputs", "turns", "chosen"]
        own = [field_name(self.prompt_field)] if self.prompt_field else known + [first for first, _ in PAIRS]
        return [name for template in self.templates for name in (fields_in(template) if template else own)]
