"""What runs on every node: the agent, its fork server and its copier."""
