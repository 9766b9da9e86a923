"""Reading and rewriting jaxprs around norms. It knows no framework."""
