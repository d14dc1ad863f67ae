"""What agents, clients and the server say to one another. Only `target` loads with NumPy alone."""
