"""The sources of guesses, and the planner that sizes their tree."""
