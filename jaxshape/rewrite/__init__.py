"""How a rule is declared, and the engine that applies rules."""
