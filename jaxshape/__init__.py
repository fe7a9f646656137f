"""Write the maths as the textbook does, and get what an expert would have tuned."""
