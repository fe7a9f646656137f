"""Plans which values share a buffer, and runs a program step by step on that plan."""
