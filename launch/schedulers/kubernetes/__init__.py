"""`launcher=kubernetes`: one Indexed Job, with one agent's pod on each node. docs/kubernetes.md describes it."""
