"""Which tokens' K/V is in which page, and what is missing. Integers only: no tensors."""
