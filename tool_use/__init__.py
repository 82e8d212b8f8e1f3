"""Chapter 9: two tasks in which a model has to call a tool."""
