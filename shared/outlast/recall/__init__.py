"""The recall eval: which ways of remembering keep a fact once it has left the window."""
