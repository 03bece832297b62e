"""The server's side of the editor extension: Protect's plan, the routes, and the results shown on nodes."""
