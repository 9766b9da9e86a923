"""All that reaches into linen's scopes and intercepts its calls. Nothing outside does either."""
