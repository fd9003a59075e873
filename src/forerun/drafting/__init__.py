"""The draft sources and draft models, and the planner that shares a pass's rows among their tokens."""
