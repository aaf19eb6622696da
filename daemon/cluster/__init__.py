"""Many nodes: they elect a leader through the store, and the others follow its requests.

The election, the connection between two daemons, the roster and a follower's life are here. In the
store it touches only `leader/`. It drives `node/`, and knows nothing of the run's records.
"""
