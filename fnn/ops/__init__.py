"""Functions on arrays: each op's plain definition, and its tuned path where that wins."""
