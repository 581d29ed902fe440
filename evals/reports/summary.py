"""The summary table as people read it."""

import pandas as pd

from evals.scorers.faults import FAULTS


def readable(summary: pd.DataFrame, score: str) -> pd.DataFrame:
    """The summary as text, with the interval beside its mean."""
    styles = dict.fromkeys((*FAULTS, "unclear", "made_up_fields"), "{:.0%}") | {
        "prompts": "{:,}",
        "errors": "{:,}",
        "mean_logprob": "{:.2f}",
    }
    styles |= {
        "step": "{:.0f}",
        "prompt_tokens": "{:.0f}",
        "weights_mb": "{:,.0f}",
        "new_tokens": "{:.0f}",
        "tokens_per_second": "{:.1f}",
    }
    text = pd.DataFrame(
        {
            name: ["n/a" if pd.isna(value) else styles.get(name, "{:.3f}").format(value) for value in column]
            for name, column in summary.items()
        },
        index=summary.index,
    )
    text.insert(1, "95% interval", (text.pop("low") + " to " + text.pop("high")).replace("n/a to n/a", "n/a"))
    titles = {
        "mean": score,
        "training_loss": "training loss",
        "general": "general set",
        "cut_off": "cut off",
        "still_thinking": "cut off while thinking",
        "macro_f1": "macro-F1",
        "majority": "majority baseline",
        "mean_logprob": "logprob",
        "prompt_tokens": "prompt tokens",
        "weights_mb": "weights, MB",
        "median_seconds": "median seconds",
        "p95_seconds": "95th percentile",
        "new_tokens": "tokens",
        "tokens_per_second": "tokens/s",
    }
    return text.drop(columns=[] if summary["errors"].any() else ["errors"]).rename(columns=titles)
