"""Chat templates: Jinja programs that come with a model, run within a budget."""
