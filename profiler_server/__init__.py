"""The server: it queues work for agents, builds tables, and answers from them."""
