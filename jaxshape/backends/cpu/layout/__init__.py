"""Operations that XLA runs slowly in one layout or type, and fast in another."""
