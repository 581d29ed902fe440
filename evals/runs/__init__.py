"""From a spec to a plan, and the one loop that carries plans out."""
