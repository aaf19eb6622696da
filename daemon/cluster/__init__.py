"""Many nodes: they elect a leader through the store, and the others follow its requests."""
