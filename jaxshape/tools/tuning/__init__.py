"""`tune=True`: times the programs between which the cost model can hardly tell, and remembers the fastest."""
