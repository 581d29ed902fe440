"""The runs of tokens that a text has had, for `no_repeat_ngram_size`."""

from dataclasses import dataclass, field

Endings = dict[int, tuple[int, ...]]  # the hash of all of a run but its last token, to the tokens that have ended it


@dataclass
class Ngrams:
    size: int
    own: Endings = field(default_factory=dict)
    of_prompt: Endings = field(default_factory=dict)  # shared by its samples

    @classmethod
    def of(cls, ids: list[int], size: int) -> "Ngrams":
        found: dict[int, set[int]] = {}
        for end in range(size - 1, len(ids)):
            found.setdefault(hash(tuple(ids[end - size + 1 : end])), set()).add(ids[end])
        return cls(size, {start: tuple(endings) for start, endings in found.items()})

    def continued(self) -> "Ngrams":
        return Ngrams(self.size, {}, self.own)

    def add_last(self, ids: list[int]) -> None:
        if len(ids) >= self.size:
            start = hash(tuple(ids[len(ids) - self.size : -1]))
            self.own[start] = (*self.own.get(start, ()), ids[-1])

    def endings(self, ids: list[int]) -> tuple[int, ...]:
        """The tokens that would repeat a run."""
        start = hash(tuple(ids[max(0, len(ids) - self.size + 1) :]))
        return self.of_prompt.get(start, ()) + self.own.get(start, ())
