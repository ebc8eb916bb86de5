"""What a function computes, as Burn's operations."""
