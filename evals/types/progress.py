"""How far a run is."""

import time
from dataclasses import dataclass, field


@dataclass
class Progress:
    total: int = 0
    reused: int = 0
    made: int = 0
    failed: int = 0
    tokens: int = 0
    unit: str = "outputs"
    is_budget: bool = False  # the work may end well before the total
    started: float = field(default_factory=time.monotonic)

    @property
    def done(self) -> int:
        return self.reused + self.made

    def __str__(self) -> str:
        seconds = max(time.monotonic() - self.started, 1e-9)
        total = f"at most {self.total:,}" if self.is_budget else f"{self.total:,}"
        parts = [f"{self.done:,} of {total} {self.unit}"]
        if self.reused:
            parts.append(f"{self.reused:,} reused")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.tokens:
            parts.append(f"{self.tokens / seconds:,.0f} tokens/s")
        if self.made and self.done < self.total and not self.is_budget:
            minutes, rest = divmod(round(seconds / self.made * (self.total - self.done)), 60)
            parts.append(f"{minutes}:{rest:02} left")
        return " · ".join(parts)
