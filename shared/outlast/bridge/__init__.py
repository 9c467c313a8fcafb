"""The only code that steps Pydantic AI: one model request or one tool call, with JSON in between."""
